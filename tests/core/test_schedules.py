import math

import pytest

from reverie.core.errors import ReverieError
from reverie.core.schedules import Schedule
from reverie.core.status import Status

WORKED = {
    "3e-4": 3e-4,
    "linear:1:0": 0.75,
    "linear:1:0.2:50%": 0.6,
    "linear:1:0.05:20%": 0.05,
    "linear:0:1:1e3": 0.25,
    "Linear: 0 : 1 : 1_000 steps": 0.25,
    "linear:0:1:10episodes": 0.4,
    "linear:0:1:100updates": 0.3,
    "cosine:1:0": (1 + math.cos(math.pi / 4)) / 2,
    "exponential:1:1e-4": 0.1,
}


@pytest.mark.parametrize(("text", "expected"), WORKED.items())
def test_a_schedule_gives_its_formula_and_survives_as_text(text, expected):
    schedule = Schedule.parse(text)
    assert schedule(Status(steps=250, episodes=4, updates=30, total_steps=1000)) == pytest.approx(expected)
    assert Schedule.parse(str(schedule)) == schedule


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fast", "neither a number"),
        ("linear:1", "neither a number"),
        ("linear:1:0:5:6", "neither a number"),
        ("linaer:1:0", "Did you mean 'linear'"),
        ("linear:1:0:5step", "Did you mean 'steps'"),
        ("linear:1:0:0%", "longer than 0"),
        ("exponential:1:0", "above 0"),
    ],
)
def test_a_bad_schedule_is_refused(text, message):
    with pytest.raises(ReverieError, match=message):
        Schedule.parse(text)

from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest

import reverie as rv
from reverie.core.coercion import Typed
from reverie.core.parts import Part, part


def wheel(size, *, spokes: int = 3):
    return size, spokes


class Settings(rv.Options):
    steps: int = rv.option(10, "Steps.", low=1)
    share: float = rv.option(0.5, "A share.", above=0, high=1)
    limit: int | None = rv.option(4, "A limit.")
    lr: rv.Schedule = rv.option(1e-3, "A rate.", low=0)
    hidden: tuple[int, ...] = rv.option((2,), "Widths.", low=1)
    fast: bool = rv.option(False, "A switch.")
    layout: Literal["one-way", "other"] = rv.option("other", "A choice.")
    out: str = rv.option("here", "Text.")
    table: dict[str, Any] = rv.option({}, "A table.")
    roller: Part = part("wheel", {"wheel": wheel}, "A part.")


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("steps", "1e6", 1_000_000),
        ("steps", "100_000", 100_000),
        ("steps", 2e3, 2000),
        ("steps", np.int64(7), 7),
        ("steps", "9007199254740993", 2**53 + 1),
        ("share", "1e-4", 1e-4),
        ("limit", "None", None),
        ("lr", "1e-4", rv.Schedule.constant(1e-4)),
        ("lr", "linear:1:0:500updates", rv.Schedule("linear", 1, 0, 500, "updates")),
        ("hidden", "64,32", (64, 32)),
        ("hidden", "[64, 32]", (64, 32)),
        ("hidden", 64, (64,)),
        ("fast", "False", False),
        ("layout", "ONE_WAY", "one-way"),
        ("out", Path("a/b"), "a/b"),
        ("table", Typed('{"a": null}'), {"a": None}),
        ("table", Typed("a = 1, b = 'x'"), {"a": 1, "b": "x"}),
        ("table", {"a": Typed("True"), "b": Typed("4x4"), "c": "1"}, {"a": True, "b": "4x4", "c": "1"}),
    ],
)
def test_a_value_is_read_as_meant_and_survives_its_record(name, given, meant):
    settings = Settings(**{name: given})
    assert getattr(settings, name) == meant
    assert type(getattr(settings, name)) is type(meant)
    assert Settings(**settings.record()) == settings


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("steps", 0, "steps must be at least 1, not 0"),
        ("steps", 1.5, "whole number"),
        ("steps", True, "finite number"),
        ("steps", "1,000", "100_000"),
        ("steps", 1e30, "below 2"),
        ("share", 0, "above 0 and at most 1"),
        ("share", "nan", "finite"),
        ("lr", "linear:1:-1", "at least 0"),
        ("lr", "liner:1:0", "Did you mean 'linear'"),
        ("lr", "nan", "lr must be"),
        ("hidden", [4, 0], "at least 1"),
        ("fast", "maybe", "true or false"),
        ("layout", "oter", "Did you mean 'other'"),
        ("table", 3, "table of names"),
        ("stpes", 3, "Did you mean 'steps'"),
        ("spokes", 3, "Did you mean 'roller.spokes'"),
        ("self", 3, "Unknown option"),
        ("roller", "whel", "Did you mean 'wheel'"),
        ("roller.spoks", 3, "Did you mean 'spokes'"),
        ("roller.spokes", "many", "spokes must be"),
        ("roller", "pathlb:Path", "Did you mean 'pathlib'"),
        ("roller", "pathlib:Pth", "Did you mean 'Path'"),
        ("roller", "parts/mine.py:Wheel", "with dots"),
    ],
)
def test_a_wrong_value_is_refused_with_its_cause(name, given, message):
    with pytest.raises(rv.ReverieError, match=message):
        Settings(**{name: given})


@pytest.mark.parametrize(
    "given",
    [
        {"roller.spokes": "5"},
        {"roller": {"spokes": 5}},
        {"roller.spokes": 5, "roller": "wheel"},
        {"roller": {"name": wheel, "spokes": 5}},
    ],
)
def test_a_parts_options_are_dotted_or_a_table(given):
    settings = Settings(**given)
    assert settings.roller.build("big") == ("big", 5)
    assert settings.record()["roller"] == {"name": "wheel", "spokes": 5}


def test_a_new_default_keeps_the_inherited_range():
    class Longer(Settings):
        steps: int = rv.option(99)

    assert (Longer().steps, Settings().steps) == (99, 10)
    with pytest.raises(rv.ReverieError, match="at least 1"):
        Longer(steps=0)


def test_settings_are_frozen():
    settings = Settings(steps=3)
    with pytest.raises(AttributeError, match="replace"):
        settings.steps = 4
    assert settings.replace(fast=True) == Settings(steps=3, fast=True)

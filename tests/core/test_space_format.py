import json
from dataclasses import replace

import pytest
from gymnasium.spaces import Box, Discrete

from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.core.space_format import check_fit, describe_spec, rebuild_spec
from tests.core.example_spaces import SPACES

TRAINED = Spec(observation_space=Box(0, 1, (2,)), action_space=Box(-1, 1, (1,)))


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_a_spec_survives_json(space):
    spec = Spec(observation_space=space, action_space=space, frame_stack=2, frame_padding="zero")
    assert rebuild_spec(json.loads(json.dumps(describe_spec(spec)))) == spec


@pytest.mark.parametrize(
    ("role", "space"),
    [("observation", Box(0, 1, (3,))), ("action", Box(-2, 2, (1,))), ("action", Discrete(2))],
)
def test_only_observation_bounds_may_differ_from_training(role, space):
    check_fit(TRAINED, replace(TRAINED, observation_space=Box(-5, 5, (2,))), "wider")
    with pytest.raises(ReverieError, match=f"{role} space .* but other has"):
        check_fit(TRAINED, replace(TRAINED, **{f"{role}_space": space}), "other")

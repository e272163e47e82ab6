"""Each kind of space reaches the env, and comes back from it, unharmed."""

import copy

import numpy as np
import pytest
from gymnasium.spaces import flatten
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from reverie.api import make_env
from reverie.core import spaces
from reverie.flows.collector import Collector
from reverie.nets.random_policy import RandomPolicy
from tests.core.example_spaces import SPACES
from tests.envs.toy_envs import Echo


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_actions_are_members_and_observations_arrive_in_order(space, mode):
    echo = Echo(copy.deepcopy(space))
    limited = TimeLimit(echo, 3)
    env = make_env(SyncVectorEnv([lambda: limited], autoreset_mode=mode) if mode else limited)
    collector = Collector(env, RandomPolicy(env.spec))
    for tick in range(10):
        row = spaces.map_space(lambda _, leaf: leaf[0].numpy(), space, collector.tick().obs)
        seen = spaces.from_arrays(space, row)
        np.testing.assert_allclose(flatten(space, seen), flatten(space, echo.shown[tick]), rtol=1e-6)
    assert len(echo.actions) == 7
    assert all(action in space for action in echo.actions)

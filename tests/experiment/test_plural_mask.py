"""A policy finds a mask in the observation under each name that training obeys."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import reverie as rv
from reverie.envs.mask_sources import NAMES
from reverie.experiment.policy import TrainedPolicy


@pytest.mark.parametrize("key", NAMES)
def test_predict_obeys_a_mask_in_the_observation(key):
    space = Dict({"position": Box(-1, 1, (2,)), key: MultiBinary(4)})
    agent = rv.make_agent("ppo", rv.Spec(observation_space=space, action_space=Discrete(4)), capture=False)
    agent.took_masks = True
    obs = {"position": np.zeros((4, 2), np.float32), key: np.eye(4, dtype=np.int8)}
    assert TrainedPolicy(agent, {}).predict(obs).tolist() == [0, 1, 2, 3]

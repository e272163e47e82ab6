import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from scipy import stats

from reverie.core.records import Spec
from reverie.nets.random_policy import RandomPolicy
from tests.envs.toy_envs import step_of


def draws(space):
    policy = RandomPolicy(Spec(observation_space=space, action_space=space))
    return policy.act(step_of("f" * 3000), {}, explore=True)[0].action.numpy()


@pytest.mark.parametrize(
    ("space", "choices"),
    [
        (Discrete(3, start=-1), 3),
        (MultiDiscrete([2, 5]), 10),
        (MultiBinary(2), 4),
        (Box(np.array([0, -1]), np.array([3, 1]), dtype=np.int64), 12),
    ],
)
def test_every_choice_is_equally_likely(space, choices):
    _, counts = np.unique(draws(space), axis=0, return_counts=True)
    assert len(counts) == choices
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(("space", "low", "width"), [(Box(0, 10), 0, 10), (Box(-np.inf, np.inf), -1, 2)])
def test_box_actions_are_uniform(space, low, width):
    assert stats.kstest(draws(space)[:, 0], stats.uniform(low, width).cdf).pvalue > 0.001

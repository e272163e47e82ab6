import gymnasium
import pytest
import torch

from reverie.api import make_env
from reverie.core.errors import ReverieWarning
from reverie.flows.evaluation import Cancelled, Evaluator, run_episodes
from reverie.nets.random_policy import RandomPolicy
from reverie.testing import Pauses
from tests.envs.toy_envs import Announcer, Counter, counters

pytestmark = pytest.mark.filterwarnings("error::reverie.core.errors.ReverieWarning")


@pytest.mark.parametrize("idle", [0.0, 0.5])
@pytest.mark.parametrize(("episodes", "returns"), [(4, [1, 1, 10, 10]), (3, [1, 1, 10]), (1, [1])])
def test_each_slot_has_a_fixed_quota(idle, episodes, returns):
    result = run_episodes(Announcer(), Pauses(counters(1, 10), idle), episodes, seed=0)
    assert result.returns == result.lengths == returns
    assert result.mean == sum(returns) / episodes


@pytest.mark.parametrize("idle", [0.0, 0.5])
def test_an_endless_episode_stops_at_the_cap_and_says_so(idle):
    with pytest.warns(ReverieWarning, match="cap of 5 steps"):
        result = run_episodes(Announcer(), Pauses(counters(10**6, 2), idle), 6, seed=0, max_steps=5)
    assert result.returns == [5, 5, 5, 2, 2, 2]
    assert result.capped == 3


def test_an_episode_that_ends_at_the_cap_is_not_capped():
    result = run_episodes(Announcer(), make_env(Counter, log_info=["success"]), 2, seed=0, max_steps=3)
    assert (result.returns, result.capped, result.info) == ([3, 3], 0, {"success": [1, 1]})


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_vector_envs_raised_time_limit_raises_the_cap(mode):
    options = {"context": "fork"} if mode == "async" else {}
    env = make_env(gymnasium.make_vec("Pendulum-v1", 1, mode, options, max_episode_steps=210))
    try:
        assert run_episodes(RandomPolicy(env.spec), env, 1, seed=0).lengths == [210]
    finally:
        env.close()


def test_a_score_depends_on_its_seed_alone_and_draws_no_training_randomness():
    env = make_env("CartPole-v1", num_envs=3)
    before = torch.get_rng_state()
    scores = [run_episodes(RandomPolicy(env.spec), env, 5, seed).returns for seed in (1, 2, 1)]
    assert scores[0] == scores[2] != scores[1]
    assert torch.equal(torch.get_rng_state(), before)


def test_an_evaluation_can_be_cancelled():
    robot = Counter(100)
    with pytest.raises(Cancelled):
        Evaluator(Announcer(), make_env(robot)).run(1, seed=0, cancelled=lambda: len(robot.actions) == 4)
    assert len(robot.actions) == 4

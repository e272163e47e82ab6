import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from scipy import stats

from reverie.api import make_env
from reverie.core import tree
from reverie.core.graphs import Graphs
from reverie.envs.control import ControlEnv
from reverie.envs.control_tasks import TASKS

# These reach past every wall, goal and speed limit.
WIDE_STATES = {
    "Acrobot-v1": ([-3.1, -3.1, -12, -28], [3.1, 3.1, 12, 28]),
    "CartPole-v1": ([-2.6, -3, -0.23, -3], [2.6, 3, 0.23, 3]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-20, -8], [20, 8]),
}


class CompiledControlEnv(ControlEnv):
    """Steps as it does in training."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.graphs = Graphs(self.spec.device, capture=None)

    def step(self, action):
        step = self.graphs.loop(super().step, action)
        assert self.graphs.outcomes == {"ControlEnv.step": None}
        return tree.clone(step)


@pytest.fixture(params=TASKS)
def name(request):
    return request.param


@pytest.fixture(params=[ControlEnv, CompiledControlEnv], ids=["eager", "compiled"])
def build(request, name):
    limit = gymnasium.spec(name).max_episode_steps
    return lambda slots, limit=limit: request.param(TASKS[name](), slots, torch.device("cpu"), limit)


def random_actions(space, n):
    """Box actions go up to twice their bounds."""
    if isinstance(space, Box):
        return torch.empty(n, 1).uniform_(-2, 2) * float(space.high[0])
    return torch.randint(int(space.n), (n,))


def assert_same_result(step, slot, reference, action):
    obs, reward, terminated, truncated, _ = reference.step(action.numpy() if action.dim() else int(action))
    np.testing.assert_allclose(step.obs[slot].numpy(), obs, rtol=1e-5, atol=1e-5)
    assert step.reward[slot].item() == pytest.approx(reward, rel=1e-5, abs=1e-5)
    assert step.cont[slot].item() == (not terminated)
    assert step.last[slot].item() == (terminated or truncated)


def test_a_plain_id_gives_a_twin_with_gymnasiums_spaces_and_limit(name):
    env = make_env(name)
    reference = gymnasium.make(name)
    assert isinstance(env, ControlEnv)
    assert env.spec.observation_space == reference.observation_space
    assert env.spec.action_space == reference.action_space
    assert env.spec.max_episode_steps == reference.spec.max_episode_steps


def test_starts_are_distributed_like_gymnasiums(name, build):
    reference = gymnasium.make(name).unwrapped
    reference.reset(seed=0)
    expected = np.array([reference.reset()[0] for _ in range(2000)])
    found = build(2000).reset(0).obs.numpy()
    for ours, theirs in zip(found.T, expected.T, strict=True):
        assert stats.ks_2samp(ours, theirs).pvalue > 0.001
        assert abs(ours.min() - theirs.min()) <= 0.02 * np.ptp(theirs)
        assert abs(ours.max() - theirs.max()) <= 0.02 * np.ptp(theirs)


def test_one_step_from_anywhere_equals_gymnasiums(name, build):
    states = np.random.default_rng(0).uniform(*WIDE_STATES[name], (300, len(WIDE_STATES[name][0])))
    env = build(300)
    env.reset(0)
    env.state.copy_(torch.from_numpy(states.T))
    actions = random_actions(env.spec.action_space, 300)
    step = env.step(actions)
    reference = gymnasium.make(name).unwrapped
    for slot, state in enumerate(states):
        reference.reset(seed=0)
        reference.state = state
        assert_same_result(step, slot, reference, actions[slot])
    assert step.last.any() == (name != "Pendulum-v1")


def test_whole_episodes_equal_gymnasiums(name, build):
    env = build(1, limit=40)
    reference = gymnasium.make(name, max_episode_steps=40)
    step = env.reset(0)
    for _ in range(3):
        assert (step.first, step.ready, step.last, step.reward, step.cont) == (True, True, False, 0, 1)
        reference.reset(seed=0)
        reference.unwrapped.state = env.state[:, 0].numpy().copy()
        while not step.last:
            action = random_actions(env.spec.action_space, 1)
            step = env.step(action)
            assert not step.first
            assert_same_result(step, 0, reference, action[0])
        # The action after `last` is not taken, so it can do no harm.
        step = env.step(torch.tensor([torch.nan]))


def test_a_restored_env_goes_on_through_later_resets(build):
    env = build(3, limit=4)
    env.reset(0)
    action = random_actions(env.spec.action_space, 3)
    env.step(action)
    restored = build(3, limit=4)
    restored.load_state_dict(env.state_dict())
    for _ in range(12):
        torch.testing.assert_close(vars(restored.step(action)), vars(env.step(action)), rtol=0, atol=0)

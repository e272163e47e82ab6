import gymnasium
import pytest
import torch
from gymnasium.spaces import Text
from gymnasium.vector import SyncVectorEnv

from reverie.api import make_env
from reverie.core.errors import ReverieError, ReverieWarning
from reverie.envs.sync_env import SyncEnv
from tests.envs.toy_envs import Counter, Echo

SHARED = Counter()
REFUSALS = [
    ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
    ("cartpole", {}, "Did you mean 'CartPole-v1'"),
    ("no_such_module:make", {}, "no_such_module"),
    ("tests.envs.toy_envs:Countr", {}, "Counter"),
    ("Pendulum-v1", {"gg": 1}, "Did you mean 'g'"),
    ("CartPole-v1", {"num_envs": 0}, "num_envs"),
    ("CartPole-v1", {"log_info": ["success"]}, "no such info"),
    ("CartPole-v1", {"num_envs": 2, "live": True}, "needs copies"),
    ("gym/CartPole-v1", {"num_envs": 5000}, "at most 4,096"),
    (7, {}, "not a int"),
    (Echo, {}, "Give it in env_kwargs"),
    (lambda: None, {}, "returned a NoneType"),
    (lambda: SHARED, {"num_envs": 2}, "same env every time"),
    (lambda: gymnasium.Env(), {}, "no observation_space"),
    (lambda: Echo(Text(3)), {}, "is a Text"),
    (Counter(), {"length": 2}, "takes no options"),
    (Counter(), {"num_envs": 2}, "needs copies"),
    (lambda: SyncVectorEnv([Counter] * 2), {"num_envs": 3}, "has 2 slots"),
    (lambda: SyncVectorEnv([Counter]), {"max_episode_steps": 3}, "Limit it inside"),
    (lambda: make_env(Counter, frame_stack=2), {"frame_stack": 3}, "already stacks 2"),
]


@pytest.mark.parametrize(("env", "options", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_a_mistake_is_refused_by_name(env, options, message):
    with pytest.raises(ReverieError, match=message):
        make_env(env, **options)


def test_a_refused_env_is_closed():
    robot = Counter()
    with pytest.raises(ReverieError, match="needs copies"):
        make_env(robot, num_envs=2)
    assert robot.closed == 1


def test_an_option_that_changes_the_task_rules_out_the_native_env():
    assert make_env("Pendulum-v1", g=3.0).sub_envs[0].adapter.env.unwrapped.g == 3
    assert isinstance(make_env("gym/Pendulum-v1"), SyncEnv)


@pytest.mark.parametrize("prefix", ["", "gym/", "gymnasium.envs:"])
@pytest.mark.parametrize("limit", [3, 203])
def test_a_time_limit_replaces_that_of_an_id(prefix, limit):
    env = make_env(f"{prefix}Pendulum-v1", max_episode_steps=limit)
    env.reset(0)
    steps = [env.step(torch.zeros(1, 1)) for _ in range(limit)]
    assert [step.last.item() for step in steps] == [False] * (limit - 1) + [True]
    assert steps[-1].cont == 1


def test_a_time_limit_that_a_factorys_own_undercuts_is_reported():
    with pytest.warns(ReverieWarning, match="own limit of 200"):
        env = make_env(lambda: gymnasium.make("Pendulum-v1"), max_episode_steps=300)
    assert env.spec.max_episode_steps == 200


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize("vector", [False, True])
def test_normalising_wrappers_are_named(name, vector):
    def factory():
        return getattr(gymnasium.wrappers, name)(Counter())

    with pytest.warns(ReverieWarning, match=name):
        make_env(SyncVectorEnv([factory]) if vector else factory)


def test_a_batched_factory_is_told_the_slots_and_the_device():
    def with_default(device, num_envs=3):
        return make_env("CartPole-v1", num_envs=num_envs, device=device)

    assert make_env(with_default).spec.num_envs == 3
    assert make_env(with_default, num_envs=5).spec.num_envs == 5
    assert make_env(lambda num_envs: with_default("cpu", num_envs)).spec.num_envs == 1

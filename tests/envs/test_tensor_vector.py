import csv
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import reverie as rv
from reverie.nets.optim import adapted_rate
from tests.envs.simulators import IsaacLike, ManiSkillLike
from tests.quick import long, read_demos, train


@pytest.fixture(autouse=True)
def no_copy_is_open():
    IsaacLike.open_copies = 0


def ticks_of(env, count, push=0.0):
    steps = [env.reset(seed=0)]
    for _ in range(count):
        step = env.step(torch.full((env.spec.num_envs, 1), push))
        steps.append(rv.Step(**{name: clone(getattr(step, name)) for name in step.__dataclass_fields__}))
    return steps


def clone(value):
    return {key: clone(each) for key, each in value.items()} if isinstance(value, dict) else value.clone()


def test_without_a_final_observation_a_truncation_keeps_to_its_own_episode():
    simulator = IsaacLike(length=3)
    *_, before, last, first = ticks_of(rv.make_env(simulator), 4)
    assert (last.last.all(), last.cont.all(), first.first.all()) == (True, True, True)
    torch.testing.assert_close(last.obs["critic"], before.obs["critic"])
    torch.testing.assert_close(last.reward, 1 - before.obs["critic"][:, 0].abs())
    assert first.obs["critic"][:, 1:].tolist() == [[0, 2]] * 4
    assert simulator.steps == 3


def test_a_final_observation_and_its_info_end_the_episode():
    *_, last, first = ticks_of(rv.make_env(ManiSkillLike(length=3), log_info=["success"]), 4)
    assert (last.obs[:, 1].tolist(), first.obs[:, 1].tolist()) == ([3] * 4, [0] * 4)
    assert last.info["success"].all()


@pytest.mark.parametrize("kind", [IsaacLike, ManiSkillLike])
def test_slots_that_end_apart_lose_no_step(kind):
    simulator = kind(num_envs=16, length=30)
    steps = ticks_of(rv.make_env(simulator), 120, push=1.0)
    for slot in range(16):
        own = [step for step in steps[1:] if step.ready[slot]]
        states = [(step.obs if kind is ManiSkillLike else step.obs["critic"])[slot] for step in own]
        for step, state, earlier in zip(own[1:], states[1:], states, strict=False):
            if step.first[slot]:
                assert (state[1], state[2]) == (0, earlier[2] + 1)
            else:
                assert float(step.reward[slot]) == pytest.approx(1 - abs(float(earlier[0]) + 0.2), abs=1e-5)
                assert step.cont[slot] == (earlier[0] + 0.2 <= 3)
        assert sum(bool(step.last[slot]) for step in own) >= 2


def test_the_episodes_count_with_their_costs():
    score = rv.evaluate(lambda obs: [0.0], ManiSkillLike(length=5), episodes=8, cost_key="cost")
    assert (score.lengths, score.costs) == ([5] * 8, [5] * 8)


def test_no_tensor_goes_through_numpy(monkeypatch):
    env = rv.make_env(IsaacLike(length=3))
    for name in ("numpy", "__array__", "tolist"):
        monkeypatch.setattr(torch.Tensor, name, None)
    assert ticks_of(env, 8)[-1].first.all()


def test_ppo_learns_with_one_copy_its_groups_and_the_preset(tmp_path):
    run = rv.train("ppo", IsaacLike, env_kwargs={"num_envs": 256}, steps=120_000, hidden=[32], out=tmp_path)
    settings = run.policy.settings
    assert (settings["rollout_steps"], settings["batch_size"]) == (24 * 256, 6 * 256)
    assert (settings["desired_kl"], settings["critic_only"]) == (0.01, ["critic"])
    assert run.summary["eval_return"] > 8
    assert run.policy.predict({"policy": [0.5, 0]})[0] < -0.5
    with (tmp_path / "metrics.csv").open(newline="") as file:
        assert {row["log/Curriculum/level"] for row in csv.DictReader(file)} - {""} == {"2.0"}
    assert not IsaacLike.open_copies
    with pytest.warns(rv.ReverieWarning, match="not exact"):
        assert rv.resume(tmp_path, steps=130_000).summary["status"] == "finished"


@pytest.mark.parametrize("agent", ["sac", long("ppo")])
def test_a_small_one_keeps_the_agents_defaults(agent, tmp_path):
    run = train(tmp_path, agent, ManiSkillLike(), num_envs=4)
    assert (run.policy.settings["preset"], run.summary["episodes"] > 0) == ("none", True)


class Count(gymnasium.Env):
    observation_space = action_space = Box(0, 99, (1,))

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), float(action[0]), False, self.steps == self.length, {}


class OnTensors(VectorWrapper):
    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return torch.from_numpy(obs), info

    def step(self, action):
        *arrays, info = self.env.step(action.numpy())
        return *map(torch.from_numpy, arrays), info


@pytest.mark.parametrize("mode", AutoresetMode, ids=str)
def test_each_of_gymnasiums_ways_to_reset_gives_whole_episodes(mode, tmp_path):
    env = OnTensors(SyncVectorEnv([partial(Count, length) for length in (3, 4, 5)], autoreset_mode=mode))
    score = rv.evaluate(lambda obs: obs, env, episodes=6, record=tmp_path / "data")
    assert sorted(score.returns) == [3, 3, 6, 6, 10, 10]
    for episode in read_demos(str(tmp_path / "data"), rv.make_env(Count(1)).spec):
        assert episode.obs[:, 0].tolist() == list(range(len(episode) + 1))


def test_the_learning_rate_follows_the_kl():
    rates = [adapted_rate(torch.tensor(3e-3), torch.tensor(kl), 0.01) for kl in (0.03, 0.01, 0.001, 0.0)]
    np.testing.assert_allclose(rates, [2e-3, 3e-3, 4.5e-3, 3e-3], rtol=1e-6)


@pytest.mark.parametrize("capture", [False, long(None)])
def test_a_rate_that_adapts_keeps_the_kl_near_what_is_desired(capture, tmp_path):
    options = {"lr": 1e-5, "steps": 8192, "rollout_steps": 512, "batch_size": 128, "capture": capture}
    run = rv.train("ppo", "Pendulum-v1", desired_kl=0.01, eval_episodes=0, out=tmp_path, **options)
    assert run.policy.agent.optimizer.lr.value > 1e-4
    with (tmp_path / "metrics.csv").open(newline="") as file:
        assert 0.002 < np.median([float(row["kl"]) for row in csv.DictReader(file) if row["kl"]]) < 0.03


def test_another_librarys_wrapper_is_named():
    class Wrapped(IsaacLike):
        def step(self, action):
            obs, reward, terminated, truncated, extras = super().step(action)
            return obs, reward, terminated | truncated, extras

    with pytest.raises(rv.ReverieError, match="without the wrapper of another library"):
        ticks_of(rv.make_env(Wrapped()), 1)


@pytest.mark.long
@pytest.mark.parametrize("wrapper", ["none", "vector", "plain"])
def test_ppo_learns_in_maniskill(wrapper, tmp_path):
    pytest.importorskip("mani_skill.envs")
    from mani_skill.utils.wrappers import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    def cart_pole():
        env = gymnasium.make("MS-CartpoleBalance-v1", num_envs=1, obs_mode="state", render_backend="none")
        return (
            env if wrapper == "none" else {"vector": ManiSkillVectorEnv, "plain": CPUGymWrapper}[wrapper](env)
        )

    run = rv.train("ppo", cart_pole, steps=30_000, out=tmp_path)
    assert rv.evaluate(run, cart_pole, episodes=5).mean > 800


class Terrains(IsaacLike):
    """A slot earns its own number in each step. With `falls`, every tenth one ends at its second."""

    def __init__(self, falls=False):
        super().__init__(num_envs=200, length=20)
        self.falls = falls

    def _move(self, action):
        _, truncated = super()._move(action)
        self.reward[:] = -1 if self.falls else torch.arange(200)
        return (torch.arange(200) % 10 == 0) & (self.state[:, 1] == 2) & self.falls, truncated


def test_every_slot_has_its_part_in_a_score(tmp_path):
    run = rv.train("ppo", Terrains, steps=8000, capture=False, out=tmp_path)
    assert run.summary["eval_return"] == pytest.approx(20 * 99.5)
    assert rv.evaluate(run, Terrains).mean == pytest.approx(20 * 99.5)


def test_the_first_slots_to_end_do_not_meet_a_target(tmp_path):
    options = {"steps": 3000, "target_return": -5, "capture": False, "out": tmp_path}
    assert rv.train("ppo", Terrains(falls=True), **options).summary["stopped_by"] == "steps"

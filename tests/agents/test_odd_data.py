"""Whole runs on outliers, on images whose bounds say nothing of their data, and on tiny images."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from safetensors.torch import load_file

import reverie as rv
from reverie.core import tree
from reverie.nets.encoders import IMAGE_ENCODERS
from tests.models.plants import Plant
from tests.quick import long, long_except

HUGE = 3.4e38


class Cue(gymnasium.Env):
    """Ten steps that each show 0 or 1, and pay 1 for the action that matches."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.show(), {}

    def step(self, action):
        reward = float(action == self.cue)
        self.age += 1
        return self.show(), reward, False, self.age == 10, {}

    def show(self):
        self.cue = int(self.np_random.random() < 0.5)
        return self.observe(self.cue)

    def observe(self, cue):
        return np.array([cue], np.float32)


class Grid(Cue):
    """The cue is the half of a grid that holds ones."""

    def __init__(self, high=255, dtype=np.uint8, shape=(1, 16, 16), peak=1):
        self.observation_space = Box(0, high, shape, dtype)
        self.peak = peak

    def observe(self, cue):
        grid = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        np.array_split(grid.reshape(-1), 2)[cue][::5] = self.peak
        return grid


class Glitch(gymnasium.Wrapper):
    """At its step `at`, the observation or the reward is `value`."""

    def __init__(self, task, field, value, at):
        super().__init__(task())
        self.fault = (field, value, at)
        self.lived = 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        field, value, at = self.fault
        self.lived += 1
        if self.lived != at:
            return obs, reward, *rest
        return (np.full_like(obs, value), reward, *rest) if field == "obs" else (obs, value, *rest)


class Gamble(Cue):
    """Action 0 pays 0.5. Action 1 pays 1, but costs 500 once in 200 times, and so is worth -1.5."""

    def step(self, action):
        reward = (-500.0 if self.np_random.random() < 0.005 else 1.0) if action else 0.5
        return self.observe(0), reward, True, False, {}


def train(agent, env, out, **options):
    run = rv.train(agent, env, out=out, eval_episodes=0, quiet=True, **options)
    files = list(out.rglob("*.safetensors"))
    assert files
    assert [name for file in files for name, each in load_file(file).items() if each.isnan().any()] == []
    return run.policy


def assert_answers(policy, task):
    assert policy.predict(np.stack([task.observe(0), task.observe(1)])).tolist() == [0, 1]
    assert rv.evaluate(policy, lambda: task, episodes=2, num_envs=1).mean == 10


@pytest.mark.parametrize("at", [1, 100])
@pytest.mark.parametrize("value", [9999.0, HUGE])
@pytest.mark.parametrize("field", ["obs", "reward"])
@pytest.mark.parametrize("agent", ["ppo", long("dqn"), long("rainbow")])
@pytest.mark.matrix(every=8)
def test_the_cue_is_learned_in_spite_of_an_outlier(agent, field, value, at, tmp_path):
    policy = train(agent, partial(Glitch, Cue, field, value, at), tmp_path, steps=4000)
    assert_answers(policy, Cue())
    # The cue's deviation is 0.5, and its returns have a root mean square of 3 to 6.
    assert policy.agent.inputs.converters[0].normalizer.scale == pytest.approx(2, rel=0.01)
    assert policy.agent.rewards.scale > 0.1


@pytest.mark.parametrize("field", ["obs", "reward"])
@pytest.mark.parametrize("agent", long_except(["mpc"], ["mpc", "pets", "ilqr", "mbpo", "me-trpo"]))
@pytest.mark.matrix(every=2)
def test_a_plant_is_controlled_in_spite_of_an_outlier(agent, field, tmp_path):
    steps = {"mbpo": 2000, "me-trpo": 3000}.get(agent, 400)
    policy = train(agent, partial(Glitch, Plant, field, -HUGE, 50), tmp_path, steps=steps)
    assert Plant.cost(policy.predict) < 1.5 * Plant.cost(Plant.best_action)


@pytest.mark.long
@pytest.mark.parametrize("agent", ["sac", "mpc"])
@pytest.mark.parametrize("field", ["obs", "reward"])
def test_an_outlier_after_the_warm_up_breaks_nothing(agent, field, tmp_path):
    options = {"hidden": [8], "prioritized": True, "value_knee": 0.1} if agent == "sac" else {"horizon": 3}
    policy = train(agent, partial(Glitch, Plant, field, HUGE, 210), tmp_path, steps=300, **options)
    assert policy.predict([HUGE, -HUGE]) in Plant().action_space


@pytest.mark.long
@pytest.mark.parametrize("bonus", ["rnd,e3b,re3", "ngu,ride,icm"])
def test_bonuses_survive_an_outlier(bonus, tmp_path):
    env = partial(Glitch, Cue, "obs", HUGE, 20)
    assert_answers(train("ppo", env, tmp_path, steps=3000, intrinsic=bonus), Cue())


@pytest.mark.long
def test_a_rare_penalty_outweighs_a_small_gain(tmp_path):
    policy = train("dqn", Gamble, tmp_path, steps=8000, epsilon=1.0, lr="linear:1e-3:0", max_grad_norm=None)
    assert policy.predict([0.0]) == 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("high", "dtype"),
    [
        (1e9, np.float32),
        (np.inf, np.float32),
        (255, np.float32),
        (255, np.uint8),
    ],
)
def test_a_grid_of_ones_is_learned_whatever_its_bound(high, dtype, tmp_path):
    train("ppo", partial(Grid, high, dtype), tmp_path, steps=3000)
    loaded = rv.load(tmp_path)
    assert_answers(loaded, Grid(high, dtype))
    assert loaded.agent.inputs(torch.from_numpy(Grid(high, dtype).observe(0))).max() == 1


@pytest.mark.filterwarnings("ignore:.*has no bf16")
@pytest.mark.parametrize("precision", [long("fp32"), "bf16"])
@pytest.mark.parametrize("shape", [long((1, 30, 4)), (3, 20, 3), long((3, 3, 3))], ids=str)
def test_tiny_images_are_learned(shape, precision, tmp_path):
    task = partial(Grid, shape=shape, peak=255)
    options = {"steps": 400, "batch_size": 16, "hidden": [16], "gamma": 0.0, "precision": precision}
    assert_answers(train("dqn", task, tmp_path, **options), task())


@pytest.mark.parametrize("shape", [(1, 30, 4), (3, 20, 3), (3, 3, 3), (1, 36, 36), (3, 64, 15), (4, 84, 84)])
@pytest.mark.parametrize("name", IMAGE_ENCODERS)
def test_no_convolution_of_a_map_one_pixel_wide_is_in_bf16(name, shape):
    encoder = IMAGE_ENCODERS[name](Box(0, 1, shape), features=4)
    maps = []
    for layer in encoder.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, inputs, output: maps.append(output))
    with torch.autocast("cpu", torch.bfloat16):
        encoder(torch.rand(1, *shape))
    is_narrow = any(1 in each.shape[2:] for each in tree.leaves(tuple(maps)))
    assert {each.dtype for each in maps} == {torch.float32 if is_narrow else torch.bfloat16}


@pytest.mark.parametrize(("shape", "precision"), [((3, 20, 3), "fp32"), ((4, 84, 84), "bf16")])
def test_auto_takes_bf16_only_for_images_that_gain(shape, precision, monkeypatch):
    monkeypatch.setattr("reverie.agents.preprocessing.has_bf16", lambda device: True)
    spec = rv.Spec(observation_space=Box(0, 255, shape, np.uint8), action_space=Discrete(2))
    assert rv.make_agent("dqn", spec).config.precision == precision

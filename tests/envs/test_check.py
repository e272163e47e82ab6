import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Text
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from reverie.envs.check import check_env
from reverie.testing import Pauses
from tests.envs.toy_envs import Counter, Echo, Scripted, counters, step_of

FIELDS = ("obs", "reward", "terminated", "truncated", "info")


class Altered(Counter):
    """A counter whose steps have some results replaced."""

    def __init__(self, **changes):
        super().__init__()
        self.changes = changes

    def step(self, action):
        return tuple((dict(zip(FIELDS, super().step(action), strict=True)) | self.changes).values())


class OldStep(Counter):
    def step(self, action):
        return super().step(action)[:4]


class OldReset(Counter):
    def reset(self, **options):
        return super().reset(**options)[0]


class Crashing(Counter):
    def step(self, action):
        raise OSError("cable loose")


class Unseeded(Counter):
    def observation(self):
        return np.random.default_rng().random(1)


class OffByOne(Counter):
    observation_space = Discrete(3)

    def observation(self):
        return int(self.count[0])


ERRORS = {
    "nan in its observation": Altered(obs=np.float32([np.nan])),
    "inf in its reward": Altered(reward=np.inf),
    "has the shape (2,)": Altered(obs=np.zeros(2)),
    "reward must be one number": Altered(reward=np.zeros(2)),
    "info must be a dict": Altered(info="done"),
    "step must return": OldStep(),
    "reset must return": OldReset(),
    "step raised OSError: cable loose": Crashing(),
    "outside its space": OffByOne(),
    "is a Text": Echo(Text(3)),
    "must be `first`": Scripted([step_of("f"), step_of("t"), step_of("m")]),
    "reward of 0": Scripted([step_of("m", first=torch.tensor([True])), step_of("t")]),
    "between 0 and 1": Scripted([step_of("f"), step_of("t", cont=torch.tensor([2.0]))]),
    "must be a bool tensor": Scripted([step_of("f", last=torch.zeros(1))]),
    "tensor of shape (1,)": Scripted([step_of("f", cont=torch.ones(1, 1))]),
    "No slot gave": Scripted([step_of("-")]),
    "Step.info['success']": Scripted([step_of("f"), step_of("t")], info_keys=("success",)),
}
WARNINGS = {
    "Every reward was 0": Counter(reward=0),
    "No episode ended": Counter(length=1000),
    "never changed": Altered(obs=np.zeros(1, np.float32)),
    "other results": Unseeded(),
    "holds -1, outside the bounds": Altered(obs=np.float32([-1])),
    "no finite bounds": Echo(Box(-np.inf, np.inf, (1,))),
    "image of float32": Echo(Box(0, 1, (3, 16, 16))),
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_broken_env_gets_an_error(message):
    report = check_env(ERRORS[message], steps=12)
    assert not report.ok
    assert message in " ".join(report.errors)


@pytest.mark.parametrize("message", WARNINGS)
def test_a_doubtful_env_gets_a_warning(message):
    report = check_env(WARNINGS[message], steps=12)
    assert report.ok
    assert message in " ".join(report.warnings)


def test_an_idle_start_does_not_hide_a_frozen_observation():
    report = check_env(Scripted([step_of("--"), step_of("ff"), step_of("m-"), step_of("tt")]), steps=12)
    assert report.warnings == ["The observation never changed."]


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        Counter,
        lambda: Pauses(counters(2, 3)),
        lambda: SyncVectorEnv([lambda: Counter(in_place=False)] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    ],
)
def test_a_sound_env_gets_no_findings(env):
    report = check_env(env, steps=60)
    assert report.errors + report.warnings == []


@pytest.mark.parametrize("form", ["instance", "factory", "vector"])
def test_a_live_check_moves_nothing(form):
    robot = Counter()
    env = {"instance": robot, "factory": lambda: robot, "vector": lambda: SyncVectorEnv([lambda: robot])}[
        form
    ]
    report = check_env(env, live=True)
    assert report.ok
    assert "Discrete(100)" in str(report)
    assert (robot.seeds, robot.actions) == ([], [])
    assert robot.closed == (form != "instance")


def test_only_allowed_actions_are_tried():
    class Strict(gymnasium.Wrapper):
        def reset(self, **options):
            obs, self.info = self.env.reset(**options)
            return obs, self.info

        def step(self, action):
            assert self.info["action_mask"][action]
            *result, self.info = self.env.step(action)
            return *result, self.info

    assert check_env(lambda: Strict(gymnasium.make("Taxi-v4")), steps=60).errors == []

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import FrameStackObservation

from reverie.api import make_env
from reverie.envs.wrappers import FrameStack, push_frame
from reverie.testing import Pauses
from tests.envs.toy_envs import Counter, counters

ACTIONS = torch.zeros(2, dtype=torch.int64)


def gymnasium_stacks(length, padding, count):
    env = FrameStackObservation(Counter(length, in_place=False), 3, padding_type=padding)
    episode = [env.reset()[0], *[env.step(0)[0] for _ in range(length)]]
    return np.array(episode * count)[:count].tolist()


@pytest.mark.parametrize("idle", [0.0, 0.6])
def test_stacks_equal_gymnasiums_however_slots_pause(idle):
    env = FrameStack(Pauses(counters(1, 5), idle), 3)
    steps = [env.reset(0), *[env.step(ACTIONS) for _ in range(40)]]
    for slot, length in enumerate((1, 5)):
        stacks = [step.obs[slot].tolist() for step in steps if step.ready[slot]]
        assert len(stacks) > 2 * length
        assert stacks == gymnasium_stacks(length, "reset", len(stacks))


def test_zero_padding_equals_gymnasiums():
    stack = torch.full((1, 3, 1), 9.0)
    for tick, expected in enumerate(gymnasium_stacks(4, "zero", 10)):
        stack = push_frame(stack, torch.tensor([[tick % 5.0]]), torch.tensor([tick % 5 == 0]), "zero")
        assert stack[0].tolist() == expected


def test_the_stacked_space_equals_gymnasiums():
    reference = FrameStackObservation(gymnasium.make("Pendulum-v1"), 4)
    assert make_env("Pendulum-v1", frame_stack=4).spec.observation_space == reference.observation_space

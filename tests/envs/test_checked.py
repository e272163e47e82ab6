"""A user's batched env is held to the contract during training, not only by `check`."""

from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from gymnasium.spaces import Box, Dict

import reverie as rv
from tests.experiment.helpers import train


class Own:
    """Four-step episodes with a reward of 1 a step. `spoil` changes each step on its way out."""

    def __init__(self, spoil=lambda step: step):
        self.spec = SimpleNamespace(
            observation_space=Box(0, 9, (1,)), action_space=Box(-1, 1, (1,)), num_envs=3, device="cpu"
        )
        self.spoil = spoil

    def reset(self, seed):
        self.time = -1
        return self.step(torch.zeros(3, 1))

    def step(self, action):
        action *= 10
        self.time = (self.time + 1) % 5
        time = torch.full((3,), float(self.time))
        flags = {"first": time == 0, "last": time == 4, "ready": time >= 0}
        return self.spoil(rv.Step(obs=time[:, None], reward=time.sign(), cont=torch.ones(3), **flags))

    def close(self):
        self.time = None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda step: {"first": step.first & False}, "must be `first`"),
        (lambda step: {"reward": step.reward[:, None]}, "Step.reward"),
        (lambda step: {"obs": step.obs.numpy()}, "Step.obs"),
        (lambda step: {"last": step.last.float()}, "bool"),
    ],
)
def test_a_broken_step_is_named(change, words, tmp_path):
    with pytest.raises(rv.ReverieError, match=words):
        train(tmp_path, env=Own(lambda step: replace(step, **change(step))), num_envs=3)


def test_an_env_may_change_its_action_in_place():
    env = rv.make_env(Own())
    flow = rv.OffPolicy(env, rv.make_agent("sac", env.spec))
    for _ in range(20):
        flow.collect()
    assert 0.5 < flow.storage.everything().action.abs().max() <= 1


def test_evaluation_gives_up_on_a_slot_that_stays_idle(monkeypatch):
    monkeypatch.setattr("reverie.flows.evaluation.STALLED_TICKS", 50)
    env = Own(lambda step: replace(step, ready=torch.tensor([True, True, False])))
    agent = rv.make_agent("ppo", rv.make_env(env).spec, hidden=())
    with pytest.warns(rv.ReverieWarning, match=r"slots \[2\]"):
        assert rv.evaluate(agent, env, eval_episodes=6).returns == [4.0] * 6


def test_stacking_does_not_turn_numbers_into_an_image():
    def tall():
        space = Box(-500, 500, (20, 16))
        return gymnasium.wrappers.TransformObservation(
            gymnasium.make("CartPole-v1"), lambda _: space.low, space
        )

    assert rv.make_agent("ppo", rv.make_env(tall, frame_stack=2).spec).config.encoder.name == "identity"


def test_an_empty_leaf_is_refused():
    env = Own()
    env.spec.observation_space = Dict(none=Box(0, 1, (0,)))
    with pytest.raises(rv.ReverieError, match="is empty"):
        rv.make_env(env)

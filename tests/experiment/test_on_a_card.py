"""Whole runs on CUDA: every agent and part, and files that move between devices."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

import reverie as rv
from reverie import testing
from reverie.agents import ONLINE
from reverie.explore.augment import AUGMENTATIONS
from reverie.explore.intrinsic import BONUSES
from reverie.models import MODELS
from reverie.planners import PLANNERS
from reverie.testing.checks import usable_spaces
from reverie.testing.tasks import Match, Spot
from tests.agents.tasks import BitFlip, Gated
from tests.agents.test_suite import MIXED, QUICK
from tests.experiment.helpers import assert_same_run, assert_same_weights, stop_at, train

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.* is not (captured|compiled)")]
PIXELS = partial(Spot, Discrete(3))


def on_card(out, agent="ppo", env="CartPole-v1", **options):
    run = train(out, agent, env, **{"device": "cuda", "eval_max_steps": 20} | options)
    assert run.summary["status"] == "finished"
    assert run.summary["updates"] > 0
    assert all(weight.is_cuda for weight in run.policy.agent.parameters())
    return run


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("agent", ONLINE)
def test_a_policy_and_a_checkpoint_move_to_the_other_device(agent, first, second, tmp_path):
    env = partial(Match, usable_spaces(agent)[0], length=7)
    options = QUICK[agent] | {"steps": 240, "eval_episodes": 1, "quiet": True}
    run = rv.train(agent, env, out=tmp_path, device=first, **options)
    assert run.summary["updates"] > 0
    moved = rv.load(tmp_path, device=second)
    torch.testing.assert_close(
        moved.state_dict(), run.policy.state_dict(), rtol=0, atol=0, check_device=False
    )
    obs = np.random.default_rng(0).uniform(-1, 1, (4, *env().observation_space.shape))
    actions = moved.player().predict(obs)
    # A planner draws its candidates from the device's own generator.
    if agent not in ("mpc", "pets", "ilqr", "td-mpc2"):
        np.testing.assert_allclose(actions, run.policy.player().predict(obs), atol=1e-4)
    resumed = rv.resume(tmp_path, env=env, device=second, steps=260, quiet=True)
    assert resumed.summary["resumed_from"] >= 240
    assert resumed.policy.spec.device.type == second


@pytest.mark.parametrize(
    ("agent", "env"), [("ppo", "CartPole-v1"), ("dqn", "CartPole-v1"), ("sac", "Pendulum-v1")]
)
def test_a_resume_is_exact(agent, env, tmp_path):
    on_card(tmp_path / "whole", agent, env, num_envs=2)
    train(tmp_path / "cut", agent, env, device="cuda", num_envs=2, eval_max_steps=20, callbacks=[stop_at(70)])
    rv.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("agent", ["ppo", "pqn", "dqn", "rainbow", "iqn", "sac", "td3"])
def test_a_captured_agent_learns(agent):
    testing.check_learning(agent, device="cuda", num_envs=16)


@pytest.mark.parametrize("bonus", [name for name, kind in BONUSES.items() if kind])
@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_a_bonus_works(agent, bonus, tmp_path):
    on_card(tmp_path, agent, intrinsic=bonus, num_envs=4)


@pytest.mark.parametrize("augment", [name for name, kind in AUGMENTATIONS.items() if kind])
def test_an_augmentation_is_captured(augment, tmp_path):
    on_card(tmp_path, "dqn", PIXELS, augment=augment, num_envs=4, steps=60)


@pytest.mark.parametrize("model", MODELS)
def test_a_model_is_fitted_and_imagined_in(model, tmp_path):
    if model == "gp":
        pytest.importorskip("gpytorch")
    table = {"name": model} | ({"fit_updates": 6} if model in ("ensemble", "mlp") else {})
    on_card(tmp_path, "dyna", "Pendulum-v1", model=table, steps=50)


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_planner_plans(planner, tmp_path):
    on_card(tmp_path, "mpc", "Pendulum-v1", planner=planner, model="linear", steps=25, eval_episodes=0)


@pytest.mark.parametrize(
    ("agent", "env", "options"),
    [
        ("dqn", partial(BitFlip, 4), {"storage": "her", "prioritized": True}),
        ("dqn", partial(BitFlip, 4), {"storage": "her", "storage_device": "cpu"}),
        ("dqn", partial(Gated, Discrete(3)), {}),
        ("ppo", partial(Gated, Discrete(3)), {}),
        ("ppo", partial(Match, MIXED), {}),
        ("ppo", PIXELS, {"center_images": True}),
        ("dqn", "CartPole-v1", {"frame_stack": 3}),
        ("ppo", "gym/CartPole-v1", {"workers": 1}),
    ],
)
def test_other_envs_and_storages_work(agent, env, options, tmp_path):
    on_card(tmp_path, agent, env, num_envs=2, **options)


@pytest.mark.parametrize("agent", ["ppo", "dqn", "dyna"])
def test_observations_on_the_host_change_nothing(agent, tmp_path):
    on_card(tmp_path / "card", agent, num_envs=2)
    on_card(tmp_path / "host", agent, num_envs=2, storage_device="cpu")
    assert_same_weights(tmp_path / "card", tmp_path / "host")


def test_a_replay_that_is_too_large_is_refused_with_its_size_and_the_way_out(tmp_path):
    with pytest.raises(rv.ReverieError, match=r"needs 2,3\d\d\.\d GB .* on cuda:0.*storage_device='cpu'"):
        on_card(tmp_path, "dqn", PIXELS, **{"storage.capacity": 10**9})


class Greedy(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, obs):
        return obs + torch.zeros(2**40 if obs.is_cuda else 1, device=obs.device)[0]


def test_activations_that_are_too_large_are_refused_with_their_size(tmp_path):
    with pytest.raises(rv.ReverieError, match=r"4096\.00 GiB.* Lower batch_size"):
        on_card(tmp_path, encoder=Greedy, capture=False)


@pytest.mark.parametrize(
    ("precision", "in_updates"),
    [("fp32", ("ieee", False)), ("tf32", ("tf32", False)), ("bf16", ("tf32", True))],
)
def test_tf32_and_bf16_follow_precision_in_updates_only(precision, in_updates, tmp_path):
    seen = set()

    class Watching(nn.Module):
        def __init__(self, space):
            super().__init__()

        def forward(self, obs):
            if obs.is_cuda:
                modes = {torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision}
                seen.add(
                    (self.training or torch.is_grad_enabled(), *modes, torch.is_autocast_enabled("cuda"))
                )
            return obs

    before = torch.backends.cudnn.conv.fp32_precision
    on_card(tmp_path, "dqn", encoder=Watching, precision=precision, capture=False)
    assert {each[1:] for each in seen if each[0]} == {in_updates}
    assert (False, "ieee", False) in seen
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_a_compiled_update_learns_the_same(tmp_path):
    options = {"precision": "fp32", "eval_episodes": 0}
    plain = on_card(tmp_path / "plain", "dqn", **options).policy.state_dict()
    compiled = on_card(tmp_path / "compiled", "dqn", compile=True, **options).policy.state_dict()
    torch.testing.assert_close(compiled, plain, rtol=1e-3, atol=1e-4)


def test_a_policy_on_a_card_is_exported(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    policy = on_card(tmp_path / "run").policy
    with warnings.catch_warnings(action="ignore"):
        rv.export(policy, tmp_path / "policy.onnx")
    assert (tmp_path / "policy.onnx").stat().st_size > 0


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_the_emulator_is_part_of_the_ticks_graph(agent, tmp_path, monkeypatch):
    """Were a replay to skip the emulator, the consoles would not be where those on the CPU are."""
    options = {"num_envs": 4, "steps": 200, "eval_episodes": 0, "encoder": {"name": "nature", "features": 8}}
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    on_card(tmp_path / "card", agent, "atari/pong", **options)
    on_card(tmp_path / "host", agent, "atari/pong", env_kwargs={"on_cpu": True}, **options)
    assert_same_weights(tmp_path / "card", tmp_path / "host")

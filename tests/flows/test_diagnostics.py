import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import reverie as rv
from reverie.core.records import Step
from reverie.core.space_format import describe_actions
from reverie.flows.diagnostics import Diagnostics
from tests.experiment.helpers import assert_same_weights, rows, train
from tests.flows.test_meta_device import on_meta, tick, weights_move_in_place  # noqa: F401
from tests.quick import long
from tests.stand_in_devices import OnlyMeta

NAN = float("nan")
SPEC = rv.Spec(
    observation_space=Dict(speed=Box(-np.inf, np.inf, (1,)), gear=Discrete(3, start=2)),
    # Only the first number has a range to be at the edge of.
    action_space=Dict(push=Box(np.float32([0, 3, -np.inf]), np.float32([10, 3, 1])), key=Discrete(5)),
    num_envs=5,
)
# Three slots with a result, one at its first step, and an idle one.
STEPS = Step(
    obs={
        "speed": torch.tensor([[[1.0], [-7.0], [2.0], [3.0], [NAN]]]),
        "gear": torch.tensor([[2, 3, 4, 2, 0]]),
    },
    reward=torch.tensor([[2.0, 5.0, 3.0, 0.0, NAN]]),
    cont=torch.ones(1, 5),
    first=torch.tensor([[False, False, False, True, False]]),
    last=torch.zeros(1, 5, dtype=torch.bool),
    ready=torch.tensor([[True, True, True, True, False]]),
)


def test_a_worked_example():
    diagnostics = Diagnostics(rv.make_agent("ppo", SPEC, normalize_obs=False, normalize_reward=False), SPEC)
    assert diagnostics.take_metrics() == {}
    push = torch.tensor([[[first, 3.0, 1.0] for first in (0.9, 5.0, 9.1, 10.0, 10.0)]])
    diagnostics.on_steps(STEPS)
    diagnostics.count_saturated({"push": push, "key": torch.zeros(1, 5)}, STEPS)
    lasting = {"reward_min": 2, "reward_max": 5}
    assert diagnostics.take_metrics() == lasting | {"input_size": 7, "action_saturation": 2 / 3}
    assert diagnostics.take_metrics() == lasting


def test_the_summary_describes_the_actions():
    assert describe_actions(SPEC.action_space) == {"action_log_choices": np.log(5), "action_numbers": 3}


def test_the_host_reads_nothing_until_a_row_is_written():
    flow = on_meta("sac")
    with OnlyMeta(), torch.no_grad():
        step, decision = tick(flow)
        flow.attached_hooks.get("diagnostics").count_saturated(decision.action, step)
    assert flow.attached_hooks.get("diagnostics").numbers_at_edge.is_meta


@pytest.mark.parametrize("capture", [False, long(True)])
def test_random_actions_are_at_an_edge_a_fifth_of_the_time(capture, tmp_path, taped_graphs):
    options = {"steps": 28_000, "warmup_steps": 28_000, "log_every": 28_000, "num_envs": 200}
    train(tmp_path, "sac", "Pendulum-v1", capture=capture, eval_episodes=0, **options)
    assert rows(tmp_path)[0]["action_saturation"] == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("agent", ["ppo", long("sac")])
def test_measuring_changes_nothing_that_is_learned(agent, tmp_path, monkeypatch):
    train(tmp_path / "measured", agent, "Pendulum-v1", augment="gaussian-noise", capture=True)
    monkeypatch.setattr(Diagnostics, "on_steps", lambda *_: None)
    monkeypatch.setattr(Diagnostics, "count_saturated", lambda *_: None)
    train(tmp_path / "plain", agent, "Pendulum-v1", augment="gaussian-noise", capture=True)
    assert_same_weights(tmp_path / "measured", tmp_path / "plain")

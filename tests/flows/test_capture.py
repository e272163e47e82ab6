"""Training with graphs, which the CPU replays as a GPU would. test_meta_device.py has the other half."""

import random
import warnings
from functools import partial

import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

import reverie as rv
from reverie import testing
from reverie.core import tree
from reverie.experiment.experiment import make_flow
from reverie.storage.rollout import SingleRows
from reverie.testing import Match
from reverie.testing.pauses import Pauses
from tests.agents.tasks import Gated
from tests.quick import long, long_except

REPLAY = {"warmup_steps": 24, "updates_per_step": 0.25, "storage.capacity": 64}
ROLLOUT = {"rollout_steps": 32, "epochs": 2}
CAPTURED = {
    "ppo": ("CartPole-v1", ROLLOUT),
    "pqn": ("CartPole-v1", ROLLOUT),
    "dqn": ("CartPole-v1", REPLAY | {"target_every": 20}),
    "rainbow": ("CartPole-v1", REPLAY | {"target_every": 20}),
    "iqn": ("CartPole-v1", REPLAY | {"prioritized": True}),
    "sac": ("Pendulum-v1", REPLAY),
    "td3": ("Pendulum-v1", REPLAY | {"noise": "ornstein-uhlenbeck"}),
    "dyna": ("Pendulum-v1", REPLAY | {"rollouts": 8, "horizon": 2, "model": {"fit_updates": 6}}),
}
MEMORY = {"memory": {"name": "lstm", "size": 4}, "sequence_length": 4}
TICK = {"_decide", "_receive", "_store_latest"}
UPDATES = ("update", "_step_critics", "_step_actor", "_step", "_update_minibatch")


def build(agent, env=None, device="cpu", **options):
    task, usual = CAPTURED[agent]
    if env is None:
        env = rv.make_env(task, num_envs=4, max_episode_steps=11, device=device)
        env.draws_every_tick = True
    learner = rv.make_agent(agent, env.spec, **{"hidden": [8], "batch_size": 8} | usual | options)
    flow = make_flow("auto", env, learner)
    flow.status.total_steps = 160
    return flow


def trained(flow, each_cycle=lambda: None):
    """The weights, the metrics of each cycle and the episodes."""
    torch.manual_seed(0)
    flow.collector.stepper.seed = 0
    metrics = []
    while flow.status.steps < flow.status.total_steps:
        metrics.append({name: float(value) for name, value in flow.advance().items()})
        each_cycle()
    weights = {name: value for name, value in flow.agent.state_dict().items() if torch.is_tensor(value)}
    return weights, metrics, flow.collector.episodes.take_finished()


def assert_same(first, second):
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1:] == second[1:]
    assert first[2]


def captured_names(flow):
    return {key[0].__name__ for key, recording in flow.graphs.recordings.items() if recording.is_captured}


@pytest.mark.parametrize(
    ("device", "in_bursts"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("agent", long_except(["ppo", "rainbow", "dyna"], CAPTURED))
def test_replays_learn_what_plain_calls_do(agent, device, in_bursts, taped_graphs, monkeypatch):
    monkeypatch.setattr("reverie.flows.bursts.DEVICES", [device] * in_bursts)
    flow = build(agent, device=device, capture=True)
    with warnings.catch_warnings(action="error", category=rv.ReverieWarning):
        replayed = trained(flow)
    expected = {"_update_minibatch"} if agent in ("ppo", "pqn") else {"_draw"}
    expected |= {"_step"} if agent == "dyna" else set()
    # Only bounded actions can saturate.
    expected |= {"_count_latest"} if CAPTURED[agent][0] == "Pendulum-v1" else set()
    if in_bursts and agent != "dyna":
        expected = expected - {"_count_latest"} | {"_tick"}
    else:
        expected |= {*TICK, "_step_native_env"}
    assert captured_names(flow) >= expected
    assert agent in ("ppo", "pqn") or captured_names(flow) & {"update", "_step_critics"}
    assert_same(replayed, trained(build(agent, device=device, capture=False)))


@pytest.mark.parametrize("agent", long_except(["td3"], CAPTURED))
def test_captured_functions_keep_their_shapes_and_addresses(agent, taped_graphs):
    flow = build(agent, capture=True)
    seen = {}

    def look():
        lasting = [*flow.agent.parameters(), *flow.agent.unwrapped.buffers()]
        found = {"agent": tuple(lasting), "storage": flow.storage.table.columns["obs"]}
        for key, recording in flow.graphs.recordings.items():
            # The decision is recorded again when the warm-up ends.
            if recording.is_captured and key[0].__name__ != "_decide":
                found[key] = (recording.inputs, recording.outputs)
        for key, tensors in found.items():
            now = tree.layout(tensors), [leaf.data_ptr() for leaf in tree.leaves(tensors)]
            assert seen.setdefault(key, now) == now

    trained(flow, look)
    # A shape that varied would make a recording for each of its values.
    updates = [key for key in flow.graphs.recordings if key[0].__name__ in UPDATES]
    assert len(updates) == (2 if agent in ("td3", "dyna") else 1)
    assert len(seen) >= 4


class LateMasks(Gated):
    """Gives its first mask only after the graphs have been captured."""

    calls = 0

    def masked(self):
        self.calls += 1
        return super().masked() if self.calls > 25 else {}


@pytest.mark.parametrize("task", [long(Match), LateMasks])
@pytest.mark.parametrize("pausing", [long(False), True])
def test_an_env_on_the_host_steps_between_two_graphs(task, pausing, taped_graphs):
    def flow(capture):
        make = partial(rv.make_env, partial(task, Discrete(3), length=5), device="cpu")
        env = Pauses([make(num_envs=1) for _ in range(4)]) if pausing else make(num_envs=4)
        return build("dqn", env, capture=capture)

    captured = flow(True)
    assert_same(trained(captured), trained(flow(False)))
    assert captured_names(captured) >= {*TICK, "_draw", "update"}
    assert "_step_native_env" not in captured_names(captured)


@pytest.mark.long
def test_a_bonus_and_an_augmentation_work_beside_graphs(taped_graphs):
    options = {"intrinsic": "ngu", "augment": "gaussian-noise"}
    flow = build("sac", capture=True, **options)
    assert_same(trained(flow), trained(build("sac", capture=False, **options)))
    assert captured_names(flow) >= {"_decide", "_step_native_env", "_receive", "_draw", "update"}
    assert flow.graphs.outcomes["Collector._store_latest"] == "a bonus scores each tick"


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "td3", "rainbow"])
def test_a_run_with_graphs_resumes_exactly(agent, taped_graphs):
    options = {"hidden": [8], "batch_size": 8, "steps": 200, "num_envs": 2} | CAPTURED[agent][1]
    testing.check_resume(agent, capture=True, device="cpu", **options)


class Counting(nn.Module):
    """An encoder whose Python state a replay would freeze."""

    def __init__(self, space):
        super().__init__()
        self.calls = 0

    def forward(self, obs):
        self.calls += 1
        return obs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_users_part_is_not_captured_unasked(device, taped_graphs):
    flow = build("dqn", device=device, encoder=Counting)
    trained(flow)
    assert flow.agent.network.encoder.calls > 2 * flow.status.updates
    assert "Counting.forward" in flow.graphs.outcomes["DQN.update"]


def jitter(batch):
    """Its draw is Python's, so every replay would add the same number."""
    return batch + random.random()


@pytest.mark.long
def test_a_users_function_that_augments_is_captured_only_on_request(taped_graphs):
    flow = build("dqn", augment=jitter)
    trained(flow)
    assert "jitter" in flow.graphs.outcomes["DQN.update"]
    for options in [{"augment": jitter, "capture": True}, {"augment": "gaussian-noise"}]:
        flow = build("dqn", **options)
        trained(flow)
        assert "update" in captured_names(flow)


def test_a_number_that_is_not_finite_stops_a_captured_tick(taped_graphs):
    flow = build("sac", capture=True, warmup_steps=0)
    for _ in range(8):
        flow.collect()
    with torch.no_grad():
        next(flow.agent.network.actor.parameters()).fill_(torch.nan)
    with pytest.raises(rv.ReverieError, match="The policy chose nan as the action of slot 0"):
        flow.collect()


@pytest.mark.parametrize(("count", "parts"), [(64, 4), (70, 4), (75, 5), (5, 1)])
def test_minibatches_use_the_rows_as_evenly_as_they_can(count, parts):
    minibatches = list(SingleRows().shuffled(torch.tensor(count), 80, 1, 16))
    assert [len(each) for each in minibatches] == [16] * parts
    uses = torch.cat(minibatches).bincount(minlength=count)
    assert len(uses) == count
    assert uses.max() - uses.min() <= 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("agent", long_except(["ppo"], ["ppo", "pqn", "rainbow", "sac", "td3"]))
def test_replays_with_a_memory_learn_what_plain_calls_do(agent, device, taped_graphs, monkeypatch):
    monkeypatch.setattr("reverie.flows.bursts.DEVICES", [device])
    flow = build(agent, device=device, capture=True, **MEMORY)
    with warnings.catch_warnings(action="error", category=rv.ReverieWarning):
        replayed = trained(flow)
    assert captured_names(flow) & set(UPDATES)
    assert_same(replayed, trained(build(agent, device=device, capture=False, **MEMORY)))

"""Training as native code: it is the eager algorithm, and it skips none of a user's Python."""

import gc
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

import reverie as rv
from reverie.agents import MODEL_FREE
from reverie.compile.program import Program
from reverie.core import graphs
from reverie.core.errors import NonFiniteError
from reverie.core.metrics import MetricSums
from reverie.envs.wrappers import Wrapper
from reverie.experiment.experiment import make_flow
from reverie.testing import Match, Pauses
from tests.experiment.helpers import assert_same_run, summary, train
from tests.flows.test_capture import Counting, LateMasks
from tests.quick import long, long_except

REPLAY = {"warmup_steps": 24, "updates_per_step": 0.25, "storage.capacity": 64, "batch_size": 8}
ROLLOUT = {"rollout_steps": 32, "batch_size": 8}
# Which rows are held out or drawn follows from their last bits, so rounding would change the data.
NETWORKS = {"hidden": [8], "fit_updates": 3, "held_out": 0, "bootstrap": False}
MODEL = {"warmup_steps": 24, "fit_every": 24, "horizon": 3, "model": NETWORKS}
ON_POLICY = ("ppo", "a2c", "drac", "daac", "drdaac", "ppg", "trpo", "impala", "pqn")
FOR_BOXES = ("sac", "ddpg", "td3", "drq-v2", "xqc", "td-mpc2", "dyna", "mbpo", "me-trpo", "mpc", "pets")
OPTIONS = {
    **{name: (ROLLOUT if name in ON_POLICY else REPLAY) | {"hidden": [8]} for name in MODEL_FREE},
    **dict.fromkeys(("dyna", "mbpo"), REPLAY | MODEL | {"hidden": [8], "rollouts": 8}),
    "td-mpc2": REPLAY | {"hidden": [8], "latent": 8, "planner": "none"},
    "dreamer": REPLAY | {"size": "tiny", "hidden": [8], "sequence_length": 4, "horizon": 3, "rollouts": 4},
    "me-trpo": MODEL | {"hidden": [8], "rollouts": 8, "iterations": 1},
    # Polishing chooses among nearly equal plans, so rounding would decide.
    **dict.fromkeys(("mpc", "pets"), MODEL | {"planner": {"name": "mppi", "polish": False, "iterations": 1}}),
}
OPTIONS["ppg"] |= {"phase_rollouts": 2, "auxiliary_epochs": 1}
STOPPED_RUN = """
import sys
from tests.experiment.helpers import stop_at, train
train(sys.argv[1], "sac", "Pendulum-v1", callbacks=stop_at(70))
"""


def build(agent, env=None, **options):
    task = "Pendulum-v1" if agent in FOR_BOXES else "CartPole-v1"
    env = env or rv.make_env(task, num_envs=4, max_episode_steps=11)
    flow = make_flow("auto", env, rv.make_agent(agent, env.spec, **OPTIONS[agent] | options))
    flow.collector.stepper.seed = 0
    flow.status.total_steps = 96
    return flow


def run(flow, steps=64, each_cycle=lambda flow: None):
    """The weights, the metrics of each cycle and the episodes."""
    torch.manual_seed(0)
    flow.status.pause_at = steps
    metrics = []
    while not flow.status.paused:
        metrics.append({name: float(value) for name, value in (flow.advance() or {}).items()})
        each_cycle(flow)
    weights = {name: value for name, value in flow.agent.state_dict().items() if torch.is_tensor(value)}
    episodes = [(each.slot, each.length, each.total) for each in flow.collector.episodes.take_finished()]
    assert flow.status.updates
    return weights, metrics, episodes


def assert_alike(first, second):
    torch.testing.assert_close(first, second, rtol=2e-3, atol=2e-4)


def causes(flow):
    return set(flow.graphs.outcomes.values()) - {None}


@pytest.mark.parametrize("agent", long_except(["ppo", "sac", "dyna", "mpc"], OPTIONS))
def test_a_compiled_run_equals_the_eager_one_within_rounding(agent):
    flow, eager = build(agent), build(agent, capture=False)
    assert_alike(run(flow), run(eager))
    assert eager.graphs.outcomes == {}
    assert None in flow.graphs.outcomes.values()
    expected = {
        "ppg": {"PPG keeps its rollouts in a list"},
        "trpo": {"TRPO's line search runs in PyTorch"},
        **{name: {"a planner's decision is compiled by itself"} for name in ("mpc", "pets")},
    }
    assert causes(flow) == expected.get(agent, set())


def test_compiled_behaviour_cloning_equals_the_eager_one(tmp_path):
    demos = {
        "observations": torch.randn(41, 3),
        "actions": torch.rand(40, 1),
        "truncations": torch.arange(40) == 39,
    }
    options = {"demos": {name: each.numpy() for name, each in demos.items()}, "steps": 20, "eval_episodes": 0}
    compiled, eager = (
        rv.train("bc", "Pendulum-v1", out=tmp_path / str(capture), capture=capture, **options)
        for capture in (None, False)
    )
    assert_alike(compiled.policy.state_dict(), eager.policy.state_dict())
    assert compiled.summary["compiled"] == ["Offline._learn"]


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
@pytest.mark.parametrize("pausing", [False, True])
@pytest.mark.parametrize("task", [long(Match), LateMasks])
@pytest.mark.matrix(every=4)
def test_any_other_env_steps_between_two_native_stretches(task, pausing, agent):
    def flow(capture):
        make = partial(rv.make_env, partial(task, Discrete(3), length=5))
        env = Pauses([make(num_envs=1) for _ in range(4)]) if pausing else make(num_envs=4)
        return build(agent, env, capture=capture)

    compiled = flow(None)
    assert_alike(run(compiled, 160), run(flow(False), 160))
    assert not causes(compiled)


@pytest.mark.parametrize("env", ["CartPole-v1", "gym/CartPole-v1"])
@pytest.mark.parametrize("agent", ["ppo", "dqn"])
@pytest.mark.matrix(every=3)
def test_one_call_runs_up_to_the_next_duty_and_nothing_is_recorded_twice(agent, env, monkeypatch):
    flow = build(agent, rv.make_env(env, num_envs=4))
    run(flow)
    calls, native_run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda program: calls.append(1) or native_run(program))
    flow.status.let_cycle_last(1000)
    flow.status.pause_at = 3000
    flow.advance()
    assert flow.status.steps >= 3000
    assert flow.status.updates > 80
    # The others only ask whether an update is due.
    assert len(calls) <= 3
    assert set(flow.graphs._counts.values()) == {1}


@pytest.mark.parametrize("agent", ["ppo", long("sac"), long("dyna")])
def test_the_length_of_the_cycles_leaves_no_trace(agent, tmp_path):
    train(tmp_path / "long", agent, "Pendulum-v1", log_every=50)
    train(tmp_path / "short", agent, "Pendulum-v1", log_every=50, callbacks=[lambda event: None])
    assert_same_run(tmp_path / "long", tmp_path / "short")


@pytest.mark.long
def test_a_run_that_began_with_a_cold_cache_resumes_exactly_with_a_warm_one(tmp_path):
    environment = os.environ | {"REVERIE_CACHE": str(tmp_path / "cache")}
    root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", STOPPED_RUN, tmp_path / "broken"], env=environment, check=True, cwd=root
    )
    kernels = set((tmp_path / "cache" / "kernels").iterdir())
    subprocess.run(
        [sys.executable, "-m", "reverie", "resume", tmp_path / "broken"], env=environment, check=True
    )
    assert set((tmp_path / "cache" / "kernels").iterdir()) == kernels
    train(tmp_path / "whole", "sac", "Pendulum-v1")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert not [file for file in (tmp_path / "broken").rglob("*.*") if file.read_bytes().count(b"\x7fELF")]


def swap_weights(flow):
    weight = flow.agent.network.head.weight0
    weight.data = 0.5 * weight.data


def load_weights(flow):
    flow.agent.network.load_state_dict(flow.agent.target.network.state_dict())


def replace_buffer(flow):
    flow.agent.optimizer.lr.value = torch.tensor(0.05)


def set_attribute(flow):
    flow.agent.optimizer.betas = (0.1, 0.5)


def replace_config(flow):
    flow.agent.config = flow.agent.config.replace(gamma=0.1)


def add_hook(flow):
    flow.agent.network.head.register_forward_hook(lambda module, inputs, output: -output)


def add_gradient_hook(flow):
    flow.agent.network.head.weight0.register_hook(torch.neg)


def replace_method(flow):
    flow.agent.target_values = lambda batch: torch.ones(len(batch.reward))


def shadow_class_attribute(flow):
    flow.env.task.TILT = 0.02


def change_class(flow):
    class Flat(rv.DQN):
        def target_values(self, batch):
            return torch.ones(len(batch.reward))

    flow.agent.__class__ = Flat


CHANGES = [swap_weights, load_weights, replace_buffer, set_attribute, replace_config]
CHANGES += [add_hook, add_gradient_hook, replace_method, shadow_class_attribute, change_class]


@pytest.mark.parametrize("change", long_except([swap_weights, add_hook], CHANGES))
def test_a_change_between_two_cycles_takes_effect(change):
    def midway(flow):
        if flow.status.updates >= 3 and not done:
            done.append(change(flow))

    results = []
    for capture in (None, False):
        done = []
        results.append(run(build("dqn", capture=capture), 96, midway))
    assert_alike(*results)
    with pytest.raises(AssertionError, match=r"not close|length of the sequences"):
        assert_alike(results[0], run(build("dqn"), 96))


def test_an_attribute_that_keeps_changing_ends_the_recording(monkeypatch):
    def anneal(flow):
        flow.agent.optimizer.eps *= 1.5

    monkeypatch.setattr(graphs, "MOST_CHANGES", 2)
    flow = build("dqn")
    assert_alike(run(flow, 96, anneal), run(build("dqn", capture=False), 96, anneal))
    assert flow.graphs.outcomes["DQN.update"] == "eps keeps changing"


def test_a_users_python_runs_every_time_and_the_rest_is_compiled(tmp_path):
    compiled, eager = (build("dqn", encoder=Counting, capture=capture) for capture in (None, False))
    assert_alike(run(compiled), run(eager))
    assert compiled.agent.network.encoder.calls == eager.agent.network.encoder.calls
    outcome = train(tmp_path, "dqn", encoder=Counting).summary
    assert "Counting.forward" in outcome["not_compiled"]["DQN.update"]
    assert {"Collector._step_and_store", "_draw"} <= set(outcome["compiled"])


class Doubling(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, obs):
        return 2 * obs


class OnlyOptions(rv.DQN):
    default_steps = 7


def test_a_users_part_is_compiled_on_request():
    flow = build("dqn", encoder=Doubling, capture=True)
    assert_alike(run(flow), run(build("dqn", encoder=Doubling, capture=False)))
    assert not causes(flow)


def test_a_users_part_with_no_python_of_its_own_is_compiled(tmp_path):
    def encoder(space):
        return nn.Sequential(nn.Linear(4, 5), nn.GELU())

    outcome = rv.train(
        OnlyOptions, "CartPole-v1", encoder=encoder, out=tmp_path, preset="none", steps=300
    ).summary
    assert outcome["not_compiled"] == {}
    assert "OffPolicy._collect_and_learn" in outcome["compiled"]


@pytest.mark.parametrize("capture", [long(None), True])
def test_a_flows_own_methods_are_called_for_every_tick_and_bout(capture):
    class Counted(rv.OffPolicy):
        ticks = bouts = 0

        def collect(self):
            self.ticks += 1
            return super().collect()

        def learn(self, batches):
            self.bouts += 1
            return super().learn(batches)

    env = rv.make_env("Pendulum-v1")
    flow = Counted(env, rv.make_agent("sac", env.spec, capture=capture, **OPTIONS["sac"]))
    run(flow)
    assert (flow.ticks, flow.bouts) == (1 + 64, (64 - 24) // 4)


@pytest.mark.parametrize("env", [long("Pendulum-v1"), "gym/Pendulum-v1"])
def test_nan_in_a_whole_loop_is_named_and_never_reaches_the_env(env):
    flow = build("sac", rv.make_env(env))
    run(flow)
    flow.agent.network.actor.head.bias1.data.fill_(torch.nan)
    flow.status.let_cycle_last(1000)
    flow.status.pause_at = 1000
    with pytest.raises(NonFiniteError, match=r"nan as the action of slot 0 at step 64\. It was not sent"):
        flow.advance()
    assert flow.collector.env.step(torch.zeros(1, 1)).obs.isfinite().all()


def test_a_loss_that_is_not_finite_stops_a_whole_loop_at_its_bout():
    flow = build("sac", rv.make_env("Pendulum-v1"))
    run(flow)
    flow.agent.target.network.head.bias1.data.fill_(torch.inf)
    flow.status.let_cycle_last(1000)
    flow.status.pause_at = 1000
    with pytest.raises(NonFiniteError, match="'critic_loss' became inf in an update at step 68"):
        flow.advance()


@pytest.mark.parametrize("agent", long_except(["sac"], ["ppo", "sac", "dyna", "mpc"]))
def test_a_longer_run_makes_no_more_recordings_or_tensors(agent):
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    flow = build(agent)
    run(flow, 100)
    before = (dict(flow.graphs._counts), tensors())
    run(flow, 1000)
    assert flow.graphs._counts == before[0]
    assert tensors() <= before[1] + 5


@pytest.mark.long
def test_a_loaded_planner_decides_as_native_code(tmp_path):
    train(tmp_path, "mpc", "Pendulum-v1", **{"planner.polish": False})
    policy = rv.load(tmp_path)
    actions = [policy.predict([1.0, 0.0, 0.5]).tolist() for _ in range(2)]
    assert actions[0] == actions[1]
    assert policy.graphs.outcomes == {"MPC._plan": None}
    assert "MPC._plan" in summary(tmp_path)["compiled"]


def test_a_class_that_is_patched_in_mid_run_takes_effect(monkeypatch):
    flow = build("dqn")
    run(flow)
    monkeypatch.setattr(type(flow.env.task), "TILT", 0.0)
    _, _, episodes = run(flow, 160)
    assert [length for _, length, _ in episodes[4:]] == [1] * len(episodes[4:]) != []


def test_batches_and_metrics_may_be_kept():
    flow = build("dqn", prioritized=True)
    run(flow)
    batches = [flow.sample() for _ in range(4)]
    losses = [flow.agent.update(batch)["q_loss"] for batch in batches]
    assert flow.graphs.outcomes["_draw"] is flow.graphs.outcomes["DQN.update"] is None
    for kept in (losses, [batch.obs for batch in batches], [batch.error for batch in batches]):
        assert len({each.sum().item() for each in kept}) == 4


def test_a_users_part_sees_infos_that_are_not_logged():
    class Braking(rv.Noise):
        def forward(self, proposal, step, carry):
            return proposal * (1 - step.info.get("brake", 0)), carry

    class WithBrake(Wrapper):
        def reset(self, seed):
            return self.env.reset(seed)

        def step(self, action):
            return replace(self.env.step(action), info={"brake": torch.ones(1, 1)})

    flow = build("td3", WithBrake(rv.make_env("Pendulum-v1")), noise=Braking, capture=True)
    run(flow)
    assert not flow.storage.everything().action[24:].any()


def test_more_metrics_than_one_table_holds():
    sums, metrics = MetricSums(torch.device("cpu")), {f"loss{number}": float(number) for number in range(70)}
    sums.add(metrics)
    sums.add({name: torch.tensor(value + 2) for name, value in metrics.items()})
    assert sums.take_means() == {name: value + 1 for name, value in metrics.items()}
    assert sums.means() == {}


def test_a_users_own_counters_cause_no_recording_whatever_their_names():
    names = ("steps", "count", "step", "mean", "ready", "action", "value", "total")

    class Counts(rv.DQN):
        def update(self, batch):
            vars(self).update({name: vars(self).get(name, 0) + 1 for name in names})
            return super().update(batch)

    class CountsToo(rv.OffPolicy):
        def advance(self):
            vars(self).update({name: vars(self).get(name, 0) + 1 for name in names})
            return super().advance()

    env = rv.make_env("CartPole-v1")
    flow = CountsToo(env, Counts(env.spec, rv.DQNConfig(hidden=(8,), warmup_steps=8, batch_size=8)))
    run(flow, 100)
    assert flow.agent.steps == flow.status.updates > 20
    assert max(flow.graphs._counts.values()) <= 2, flow.graphs.outcomes

"""Ticks that are launched without a look at their counts, held to those that are read one by one."""

import pytest
import torch

import reverie as rv
from reverie.flows import bursts
from tests.experiment.helpers import assert_same_run, stop_at, train
from tests.quick import long

CASES = [
    ("pqn", {"rollout_steps": 96, "epsilon": "linear:1:0:300steps"}),
    ("dqn", {"train_every": 40, "updates_per_step": 0.1, "epsilon": "linear:1:0:80%", "target_every": 30}),
    long("ppo", {"rollout_steps": 96}),
    long("dqn", {"train_every": 1, "updates_per_step": 0.03, "prioritized": True}),
]


@pytest.fixture
def on_the_cpu(monkeypatch):
    """Gives the number of ticks in each burst."""
    lengths = []
    read = bursts.Bursts._read

    def counting_read(self):
        before = self._collector.status.steps
        read(self)
        lengths.append(-(-(self._collector.status.steps - before) // 6))

    def switch_on():
        monkeypatch.setattr(bursts, "DEVICES", ("cpu",))
        monkeypatch.setattr(bursts.Bursts, "_read", counting_read)
        return lengths

    return switch_on


def run(out, agent, **options):
    return train(out, agent, **{"num_envs": 6, "steps": 400, "log_every": 100, "capture": False} | options)


@pytest.mark.parametrize(("agent", "options"), CASES)
def test_bursts_learn_what_single_ticks_do(agent, options, on_the_cpu, tmp_path):
    run(tmp_path / "single", agent, **options)
    lengths = on_the_cpu()
    run(tmp_path / "bursts", agent, **options)
    assert max(lengths) >= 5
    assert_same_run(tmp_path / "single", tmp_path / "bursts")


@pytest.mark.long
@pytest.mark.parametrize(("agent", "options"), CASES)
def test_a_resume_is_exact(agent, options, on_the_cpu, tmp_path):
    on_the_cpu()
    run(tmp_path / "whole", agent, **options)
    run(tmp_path / "cut", agent, callbacks=[stop_at(170)], **options)
    rv.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_an_action_that_is_not_finite_reaches_neither_the_env_nor_the_replay(on_the_cpu):
    on_the_cpu()
    env = rv.make_env("Pendulum-v1", num_envs=6)
    agent = rv.make_agent("sac", env.spec, hidden=[8], warmup_steps=0, train_every=60, capture=False)
    flow = rv.OffPolicy(env, agent)
    flow.collect()
    with torch.no_grad():
        next(agent.network.actor.parameters()).fill_(torch.nan)
    with pytest.raises(rv.ReverieError, match="The policy chose nan as the action of slot 0 at step 0"):
        flow.advance()
    assert env.elapsed.min() > 1
    assert env.state.isfinite().all()
    assert len(flow.storage) == 0


def test_a_step_that_is_not_finite_is_neither_stored_nor_blamed_on_the_policy(on_the_cpu):
    on_the_cpu()
    env = rv.make_env("CartPole-v1", num_envs=6)
    flow = rv.OffPolicy(env, rv.make_agent("dqn", env.spec, warmup_steps=0, train_every=60, capture=False))
    flow.collect()
    env.state[0, 1] = torch.nan
    with pytest.raises(rv.ReverieError, match="The env gave a number that is not finite at step 0"):
        flow.advance()
    assert len(flow.storage) == 0
    assert all(
        buffer.isfinite().all() for buffer in flow.agent.inputs.converters[0].normalizer.buffers(False)
    )


@pytest.mark.gpu
def test_the_host_reads_a_few_times_in_a_rollout_of_32_ticks():
    env = rv.make_env("CartPole-v1", num_envs=64, device="cuda")
    flow = rv.OnPolicy(env, rv.make_agent("ppo", env.spec, rollout_steps=32 * 64))
    flow.advance()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as reads:
            flow._fill()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert flow.graphs.outcomes["Bursts._tick"] is None
    assert len(flow.storage) >= 32 * 64
    assert len(reads) <= 16

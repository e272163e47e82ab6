"""Actors, nodes and learners that are killed. Each test starts a Ray of its own."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import reverie as rv
from reverie.cli.main import main
from reverie.core.cluster import loopback_only
from tests.experiment import processes
from tests.experiment.helpers import checkpoint_steps, rows, summary
from tests.flows.actor_tasks import PATIENCE, SMALL, Signing, is_alive, steps_by_process, wait_until

ray = pytest.importorskip("ray")
cluster_utils = pytest.importorskip("ray.cluster_utils")

pytestmark = pytest.mark.long

# A node that refuses its health checks is found dead in a second or two, and one that is only slow is not.
PROMPT_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
# More than any test reaches: a callback lowers it.
ENDLESS = 10**9


def family(pid):
    process = psutil.Process(pid)
    return {process, *process.children(recursive=True)}


def raylet_of(node):
    return node.all_processes["raylet"][0].process.pid


@pytest.fixture
def cluster():
    with loopback_only():
        cluster = cluster_utils.Cluster()
        try:
            cluster.add_node(resources={"TPU": 0}, include_dashboard=False, _system_config=PROMPT_CHECKS)
            yield cluster
        finally:
            cluster.shutdown()


def test_training_outlives_an_actor_and_then_a_node(cluster, tmp_path):
    others = family(os.getpid()) - family(raylet_of(cluster.head_node))
    node = cluster.add_node(resources={"TPU": 0})
    seen = set()
    latest = {}

    def until(**wanted):
        while any(latest[name] != value for name, value in wanted.items()):
            yield
        seen.update(family(os.getpid()))

    def actor_on(node):
        (actor,) = [each for each in family(raylet_of(node)) if each.pid in steps_by_process(tmp_path)]
        return actor

    def until_both_have_stepped(processes):
        while len(steps_by_process(tmp_path)) < processes:
            yield

    def mishaps(status):
        yield from until_both_have_stepped(2)
        yield from until(running_actors=2, lost_actors=0)
        actor_on(cluster.head_node).kill()
        yield from until_both_have_stepped(3)
        yield from until(running_actors=2, lost_actors=1)
        assert is_alive(actor_on(node))
        cluster.remove_node(node, allow_graceful=False)
        # The head has room for one actor, so the other waits for a new node.
        yield from until(running_actors=1, lost_actors=2)
        cluster.add_node(resources={"TPU": 0})
        yield from until_both_have_stepped(4)
        yield from until(running_actors=2, lost_actors=2)
        status.total_steps = status.steps + 200

    def step_script(event):
        if not latest:
            latest["script"] = mishaps(event.status)
        latest.update(event.metrics)
        next(latest["script"], None)
        assert event.status.seconds < 2 * PATIENCE

    options = SMALL | {"actors": 2, "ray_address": cluster.address, "steps": ENDLESS, "log_every": 100}
    with pytest.warns(rv.ReverieWarning, match="was lost"):
        run = rv.train(
            "impala", partial(Signing, tmp_path), out=tmp_path / "run", callbacks=[step_script], **options
        )

    assert (run.summary["status"], run.summary["stopped_by"]) == ("finished", "steps")
    assert rows(run.path)[-1]["lost_actors"] == 2
    stepped = steps_by_process(tmp_path)
    # A lost actor takes at most its one rollout with it.
    assert 0 <= sum(stepped.values()) - run.summary["steps"] <= 2 * SMALL["rollout_steps"]
    assert not ray.is_initialized()
    wait_until(lambda: not any(map(is_alive, stepped)))
    assert is_alive(raylet_of(cluster.head_node))
    cluster.shutdown()
    wait_until(lambda: not any(map(is_alive, seen - others)))


def command_in_own_group(words):
    os.setsid()
    sys.exit(main(words))


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)],
)
def test_a_signal_saves_the_run_and_leaves_no_process(number, status, tmp_path):
    """A terminal and Slurm signal Ray's processes too. SIGKILL hits the learner alone."""
    out = tmp_path / "run"
    options = SMALL | {"actors": 1, "steps": ENDLESS, "out": out, "env_kwargs.folder": tmp_path}
    options |= {"checkpoint_every": 100} if number == signal.SIGKILL else {}
    words = ["train", "impala", "tests.flows.actor_tasks:Signing"]
    words += [f"--{name}={value}" for name, value in options.items()]
    with processes.started(command_in_own_group, words, output=tmp_path / "output") as process:
        wait_until(lambda: sum(steps_by_process(tmp_path).values()) > 300 or not process.is_alive())
        started = family(process.pid)
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        process.join(PATIENCE)
        output = Path(tmp_path / "output").read_text()
        assert process.exitcode == status, output
    assert set(steps_by_process(tmp_path)) < {each.pid for each in started}
    wait_until(lambda: not any(map(is_alive, started)))
    assert "Traceback" not in output
    saved = checkpoint_steps(out)[-1]
    assert saved >= 200
    if number != signal.SIGKILL:
        assert (summary(out)["status"], summary(out)["steps"]) == ("interrupted", saved)
    run = rv.resume(out, actors=0, steps=saved + 50)
    assert (run.summary["status"], run.summary["resumed_from"]) == ("finished", saved)

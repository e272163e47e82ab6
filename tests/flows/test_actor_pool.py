"""The distributed flow on a stand-in for Ray, with actors in this process and a clock of its own."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import reverie as rv
from reverie.core.errors import EnvLost
from reverie.flows import actor_pool, distributed
from reverie.testing import Constant
from tests.experiment.helpers import checkpoint_steps, rows, stop_at
from tests.flows.actor_tasks import SMALL, Failing

pytestmark = pytest.mark.filterwarnings("ignore:Actor 0 was")


class RayError(Exception):
    pass


class RayTaskError(RayError):
    def __init__(self, cause):
        self.cause = cause


@dataclass(eq=False)
class Answer:
    value: object = None
    is_ready: bool = True


class Handle:
    """After the Ray's `rollouts`, it gives its `fate` for an answer."""

    def __init__(self, kind, ray):
        self.actor, self.ray, self.delivered = kind(), ray, 0

    def __getattr__(self, name):
        return SimpleNamespace(remote=partial(self.call, name))

    def call(self, name, *arguments):
        self.delivered += name == "collect"
        if self.delivered > self.ray.rollouts:
            return Answer(RayError("it died"), is_ready=self.ray.fate == "dies")
        try:
            # An actor takes over its process's warnings.
            with warnings.catch_warnings():
                return Answer(getattr(self.actor, name)(*arguments))
        except Exception as error:
            return Answer(RayTaskError(error))


class Ray:
    exceptions = SimpleNamespace(RayError=RayError, RayTaskError=RayTaskError)
    rollouts, fate, now = float("inf"), None, 0.0

    def __init__(self):
        self.killed = []
        self.kill = self.killed.append

    def cluster_resources(self):
        return {"CPU": 2}

    def remote(self, num_cpus):
        return lambda kind: SimpleNamespace(remote=partial(Handle, kind, self))

    def wait(self, answers, timeout, num_returns=1):
        ready = [answer for answer in answers if answer.is_ready][:num_returns]
        self.now += 0 if ready else timeout
        return ready, None

    def get(self, answer):
        if isinstance(answer.value, RayError):
            raise answer.value
        return answer.value


@pytest.fixture
def ray(monkeypatch):
    ray, threads = Ray(), torch.get_num_threads()
    monkeypatch.setattr(distributed, "connected", lambda *_: nullcontext(ray))
    clock = SimpleNamespace(monotonic=lambda: ray.now, perf_counter=lambda: ray.now)
    monkeypatch.setattr(actor_pool, "time", clock)
    yield ray
    torch.set_num_threads(threads)


def train(out, env=Constant, **options):
    usual = {"actors": 1, "steps": 64, "log_every": 1, "capture": False}
    return rv.train("impala", env, out=out, **SMALL | usual | options)


def test_each_rollout_of_two_actors_is_learned_from_also_after_a_resume(ray, tmp_path):
    train(tmp_path, actors=2, steps=128, capture=None, callbacks=[stop_at(64)])
    with pytest.warns(rv.ReverieWarning, match="not exact"):
        summary = rv.resume(tmp_path).summary
    assert (summary["resumed_from"], summary["steps"], summary["updates"]) == (64, 128, 8)
    assert max(row["policy_lag"] for row in rows(tmp_path)) > 0
    assert len(ray.killed) == 2 * 2


@pytest.mark.parametrize(("fate", "words"), [("dies", "was lost"), ("hangs", "was silent for 5 s")])
def test_an_actor_that_delivers_between_failures_is_replaced_without_limit(fate, words, ray, tmp_path):
    ray.rollouts, ray.fate = 1, fate
    with pytest.warns(rv.ReverieWarning, match=words):
        train(tmp_path, actor_restarts=1, actor_timeout=5)
    assert [row["lost_actors"] for row in rows(tmp_path)] == [0, 1, 2, 3]
    assert ray.now == pytest.approx(0 if fate == "dies" else 3 * 5, abs=1)


def test_actors_that_never_deliver_end_the_run(ray, tmp_path):
    ray.rollouts, ray.fate = 0, "dies"
    with pytest.raises(EnvLost, match="used up actor_restarts=1"):
        train(tmp_path, actor_restarts=1)


def test_an_env_that_raises_ends_the_run_with_a_checkpoint(ray, tmp_path):
    with pytest.raises(EnvLost, match=r"(?s)In actor 0.*the arm fell off"):
        train(tmp_path, partial(Failing, "raise", 20))
    assert checkpoint_steps(tmp_path) == [32]

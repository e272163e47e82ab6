"""What runs in a Ray actor, and what passes between it and the learner."""

import io
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.capturing import attach_graphs
from reverie.agents.impala import ActorsConfig
from reverie.core.errors import EnvLost, ReverieError
from reverie.core.protocols import Env
from reverie.core.records import Rollout, Spec
from reverie.core.seeding import GlobalGenerators, child_seed
from reverie.core.space_format import check_fit
from reverie.core.status import Status
from reverie.envs.wrappers import share_status
from reverie.flows.collector import Collector
from reverie.flows.episodes import Episode
from reverie.nets.policy_state import load_policy_state_dict, policy_state_dict

CPU = torch.device("cpu")


@dataclass(kw_only=True)
class Setup:
    """What an actor builds its env and its copy of the agent from."""

    open_env: Callable[[], Env]
    agent: type[Agent]
    config: ActorsConfig
    spec: Spec


@dataclass(kw_only=True)
class Weights:
    state: dict[str, Any]
    counters: dict[str, Any]
    """The run's. Its updates so far are the version of the weights."""
    total_steps: int | None
    total_seconds: float | None

    @classmethod
    def of(cls, agent: Agent, status: Status) -> "Weights":
        return cls(
            state=policy_state_dict(agent),
            counters=status.state_dict(),
            total_steps=status.total_steps,
            total_seconds=status.total_seconds,
        )

    def load_into(self, agent: Agent, status: Status) -> None:
        """An env's own schedules follow the status, so it gets the whole run's progress."""
        load_policy_state_dict(agent, self.state)
        status.load_state_dict(self.counters)
        status.total_steps = self.total_steps
        status.total_seconds = self.total_seconds


@dataclass(kw_only=True)
class ActorResult:
    rollout: Rollout
    version: int
    """That of the weights that it was collected with."""
    steps: int
    is_whole: bool
    """False where the end of the run's budget cut it short."""
    episodes: list[Episode]
    warnings: list[str]


@contextmanager
def _reporting() -> Iterator[None]:
    """Another library's error may not unpickle in the learner, so it goes as text."""
    try:
        yield
    except ReverieError:
        raise
    except Exception:
        raise EnvLost(f"The env or the agent raised an error.\n{traceback.format_exc().strip()}") from None


class Actor:
    """The ordinary collector on the CPU. Its episodes go on from one rollout to the next."""

    def __init__(self) -> None:
        self.env: Env | None = None
        self.warnings: list[str] = []

    def greet(self) -> None:
        """It answers once Ray has found room for it."""

    @_reporting()
    def open(self, import_paths: list[str], packed_setup: bytes, seed: int) -> None:
        sys.path += [path for path in import_paths if path not in sys.path]
        # They belong in the run's log, which the learner writes.
        warnings.showwarning = lambda message, *_, **__: self.warnings.append(str(message))
        setup: Setup = unpack(packed_setup)
        config = setup.config
        torch.set_num_threads(max(int(config.actor_cpus), 1))
        GlobalGenerators(CPU).seed(child_seed(seed, "acting"))
        self.env = env = setup.open_env()
        _check_env(env, setup.spec)
        self.agent = setup.agent(env.spec, config).eval()
        self.status = Status()
        share_status(env, self.status)
        self.storage = config.storage.build(env.spec, config.rollout_steps)
        self.collector = Collector(env, self.agent, self.storage, status=self.status)
        self.collector.run_on(attach_graphs(self.agent))
        self.collector.stepper.seed = child_seed(seed, "env")
        # The learner gave the same ones when it opened the env.
        self.warnings.clear()

    @_reporting()
    def collect(self, packed_weights: bytes, most_steps: int) -> bytes:
        weights: Weights = unpack(packed_weights)
        status = self.status
        weights.load_into(self.agent, status)
        steps_before = status.steps
        while not (is_whole := self.storage.full) and status.steps - steps_before < most_steps:
            self.collector.tick()
        cautions, self.warnings = self.warnings, []
        result = ActorResult(
            rollout=self.storage.drain(),
            version=status.updates,
            steps=status.steps - steps_before,
            is_whole=is_whole,
            episodes=self.collector.episodes.take_finished(),
            warnings=cautions,
        )
        return pack(result)

    def close(self) -> None:
        if self.env is not None:
            self.env.close()


def _check_env(env: Any, learners: Spec) -> None:
    if not isinstance(env, Env) or not hasattr(env.spec, "num_envs"):
        raise ReverieError("open_env must return a reverie.Env. Wrap yours with make_env.")
    check_fit(learners, env.spec, "the actor's env")
    if (env.spec.num_envs, env.spec.device) != (learners.num_envs, CPU):
        raise ReverieError(
            f"An actor's env must have the learner's {learners.num_envs} slots, on the CPU. "
            f"It has {env.spec.num_envs}, on {env.spec.device}."
        )


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return super().reducer_override(value)
        value = value.detach().cpu()
        if value.dtype == torch.bfloat16:
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return _as_tensor, (value.numpy(),)


def _as_tensor(array: Any) -> Tensor:
    return torch.from_numpy(array)


def pack(message: Any) -> bytes:
    """Tensors arrive on the CPU. They go as arrays, since PyTorch writes an archive for each of its own."""
    packed = io.BytesIO()
    _Packer(packed).dump(message)
    return packed.getvalue()


def unpack(packed: bytes) -> Any:
    return pickle.loads(packed)

"""The `Env` whose slots are in worker processes."""

import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch

from reverie.core.errors import EnvLost, ReverieError
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.envs.commands import Command
from reverie.envs.config import EnvConfig
from reverie.envs.faults import Fault, FaultTracker
from reverie.envs.gym_wrappers import goal_functions
from reverie.envs.registry import Request
from reverie.envs.reset_options import ResetOptions, progress_of
from reverie.envs.sub_env import EpisodeLog
from reverie.envs.sync_env import count_copies, obstacle_to_replay, warn_if_inexact
from reverie.envs.workers import memory
from reverie.envs.workers.host import TICK, Shard
from reverie.envs.workers.pool import STARTING_SECONDS, Pool, Worker, request_for

PATIENCE_SECONDS = 5.0
"""With wait="any", a step that has no slot ready returns after this, so that a run can still be stopped."""


class WorkerEnv:
    """With wait="all" it gives the very steps and checkpoints that the same copies give in one process."""

    def __init__(self, source: Callable[[], Any], config: EnvConfig, request: Request, count: int) -> None:
        self.config = config
        self._seed = 0
        self._broken = False
        self._follows_schedules = ResetOptions(config.reset_options).has_schedules and not request.evaluating
        self._status: Status | None = None
        self._unseen: set[int] = set()
        """The workers whose latest results a save has waited for, and no step has shown."""
        build_seed = random.getrandbits(31)
        try:
            builds = [request_for("build", source, child_seed(build_seed, index)) for index in range(count)]
        except Exception as error:
            raise ReverieError(
                f"The env's factory or options cannot be sent to a worker: {error}."
            ) from error
        with ExitStack() as self._closing:
            self.pool = Pool(count, config.worker_timeout, config.worker_restarts)
            self._closing.callback(self.pool.close)
            one, has_goals, caught = self.pool.ask_all(builds, STARTING_SECONDS)[0]
            for warning in caught:
                warnings.warn(warning, stacklevel=2)
            self._make_shards(one, count_copies(request, one.num_envs, at_least=count), request.device)
            self.pool.ask_all([request_for("attach", shard) for shard in self._shards], STARTING_SECONDS)
            if has_goals:
                # Hindsight replay calls a goal env's functions in the learner.
                local = source().build_one()
                self._closing.callback(local.close)
                self.spec: Spec = replace(self.spec, goals=goal_functions(local))
            self._closing = self._closing.pop_all()
        self._builds = builds
        self._prepare_for_restarts()

    def _make_shards(self, one: Spec, copies: int, device: torch.device) -> None:
        config = self.config
        agents = one.num_envs
        self.spec = replace(one, num_envs=copies * agents, device=device, **config.info_spec)
        block, self.arrays = memory.create(self.spec, config.action_masks)
        self._closing.callback(Finalize(self, block.unlink, exitpriority=5))
        on_cpu = replace(self.spec, device=torch.device("cpu"))
        parts = np.array_split(range(copies), len(self.pool.workers))
        self._shards = [
            Shard(range(part[0], part[-1] + 1), agents, on_cpu, config.action_masks, block.name)
            for part in parts
        ]
        self._own_state: list[bytes | None] = [None] * copies
        """As of the last save. A worker that is replaced goes on from it."""
        self.faults = FaultTracker(copies)
        self._worker_of_slot = np.repeat(range(len(parts)), [len(part) * agents for part in parts])

    def _prepare_for_restarts(self) -> None:
        self.pool.restart_requests = partial(
            _restart_requests, self._builds, self._shards, self._seed, self._own_state
        )

    def follow(self, status: Status) -> None:
        self.pool.status = status
        self._status = status if self._follows_schedules else None

    def obey(self, command: Command) -> list[Any]:
        results = self._ask_each("obey", None, command)
        if command.verb != "get":
            # A worker that is replaced must not fall back to before the command.
            self.own_state()
        for result in results:
            if isinstance(result, Fault):
                raise result.error
        return results

    def reset(self, seed: int) -> Step:
        with self._in_use():
            self.pool.wait_for_all()
            self._unseen.clear()
            self._take_faults()
            self._seed = seed
            self._prepare_for_restarts()
            self.arrays.episode[:] = -1
            self.pool.ask_all([request_for("abandon", seed)] * len(self._shards))
            step = self._tick()
        self.faults.judge(self._take_faults())
        return step

    def step(self, action: Tree) -> Step:
        with self._in_use():
            # A worker that is still busy has yet to read its actions.
            self.arrays.put_actions(action, self._idle_slots())
            step = self._tick()
        steps = None if self.config.wait == "all" else int(step.ready.sum())
        self.faults.note_tick(self._take_faults(), step, steps)
        return step

    def _take_faults(self) -> list[Fault]:
        faults: list[Fault] = []
        for worker in self.pool.workers:
            if worker.faults:
                faults += worker.faults
                worker.faults = []
        return faults

    def close(self) -> None:
        self._broken = True
        # The block cannot be unmapped while an array points into it.
        vars(self).pop("arrays", None)
        self._closing.close()

    def _idle_slots(self) -> np.ndarray:
        return np.array([not worker.pending for worker in self.pool.workers])[self._worker_of_slot]

    def _tick(self) -> Step:
        pool = self.pool
        until = time.monotonic() + PATIENCE_SECONDS
        if self._status is not None:
            self.arrays.progress[:] = progress_of(self._status)
        if self._unseen:
            return self._show_unseen()
        while True:
            for worker in pool.workers:
                if not worker.pending:
                    worker.ask(TICK, pool.timeout)
            if self.config.wait == "all":
                pool.wait_for_all()
                return self.arrays.step()
            pool.wait_for_any(until)
            ready = self._idle_slots() & self.arrays.ready
            if ready.any() or time.monotonic() >= until:
                return replace(self.arrays.step(), ready=torch.from_numpy(ready).to(self.spec.device))

    def _show_unseen(self) -> Step:
        unseen = np.isin(self._worker_of_slot, list(self._unseen))
        step = self.arrays.step()
        ready = torch.from_numpy(unseen & self.arrays.ready).to(self.spec.device)
        for worker in self.pool.workers:
            if worker.index not in self._unseen:
                worker.ask(TICK, self.pool.timeout)
        self._unseen.clear()
        return replace(step, ready=ready)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """After an error, nobody knows which results have been shown."""
        if self._broken:
            raise ReverieError("This env is closed, or one of its workers has failed. Make a new one.")
        self._broken = True
        yield
        self._broken = False

    def own_state(self) -> Any:
        """Once a worker has failed, that of the last save has to do."""
        if not self._broken:
            with suppress(EnvLost):
                self._own_state[:] = self._ask_each("own_state")
        return list(self._own_state)

    def load_own_state(self, state: Any, seeds_anew: bool) -> list[str]:
        self._own_state[:] = [*state, *self._own_state[len(state) :]][: len(self._own_state)]
        return self._ask_each("load_own_state", self._own_state, seeds_anew)

    def _ask_each(self, method: str, each: list[Any] | None = None, *arguments: Any) -> list[Any]:
        """Each worker gets its part of `each`. Returns their replies, end to end."""
        requests = []
        for shard in self._shards:
            part = [] if each is None else [[each[index] for index in shard.copies]]
            requests.append(request_for(method, *part, *arguments))
        with self._in_use():
            self._unseen |= {worker.index for worker in self.pool.workers if worker.pending}
            return [item for reply in self.pool.ask_all(requests) for item in reply]

    def state_dict(self) -> State:
        state: State = {"seed": self._seed, "live": False}
        if self.config.wait == "all" and not self._broken:
            logs = self._ask_each("logs")
            self._own_state[:] = [log["own"] for log in logs]
            return state | {"logs": logs}
        owns = self.own_state()
        numbers = self.arrays.episode[:: self._shards[0].agents].tolist()
        logs = [
            vars(EpisodeLog(number, over=False)) | {"actions": b"", "own": own}
            for number, own in zip(numbers, owns, strict=True)
        ]
        cause = "a worker had failed" if self._broken else "with wait='any' the workers run ahead of a save"
        return state | {"logs": logs, "unlogged": cause}

    def load_state_dict(self, state: State) -> None:
        self._seed = state["seed"]
        self._prepare_for_restarts()
        self._own_state[:] = [log["own"] for log in state["logs"]]
        parts = [[state["logs"][index] for index in shard.copies] for shard in self._shards]
        requests = [request_for("restore", self._seed, logs, obstacle_to_replay(state)) for logs in parts]
        with self._in_use():
            # A replay takes as long as its episode did, after up to two resets.
            longest = max(sum(log["length"] + 2 for log in logs) for logs in parts)
            replies = self.pool.ask_all(requests, (self.config.worker_timeout or 0) * longest)
        warn_if_inexact([report for reply in replies for report in reply])


def _restart_requests(
    builds: list[bytes], shards: list[Shard], seed: int, own_state: list[bytes | None], worker: Worker
) -> list[bytes]:
    shard = shards[worker.index]
    return [
        builds[worker.index],
        request_for("attach", shard),
        request_for("restart", seed, [own_state[index] for index in shard.copies]),
    ]

"""The `Env` whose slots are in worker processes."""

import random
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize

import numpy as np
import torch

from reverie.core.errors import ReverieError
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.envs.config import EnvConfig
from reverie.envs.copies import Copies
from reverie.envs.gym_wrappers import goal_functions
from reverie.envs.registry import Request
from reverie.envs.simulators import EpisodeLog, obstacle_to_replay, warn_of_abandoned
from reverie.envs.workers import memory
from reverie.envs.workers.host import TICK, Share
from reverie.envs.workers.pool import STARTING_SECONDS, Pool
from reverie.envs.workers.worker import Worker, request_for

PATIENCE_SECONDS = 5.0
"""With wait="any", a step that has no slot ready returns after this, so that a run can still be stopped."""


class WorkerEnv:
    """With wait="all" it gives the very steps and checkpoints that the same copies give in one process."""

    def __init__(self, copies: Copies, config: EnvConfig, request: Request, count: int) -> None:
        self.config = config
        self._seed = 0
        self._broken = False
        build_seed = random.getrandbits(31)
        try:
            builds = [request_for("build", copies, child_seed(build_seed, index)) for index in range(count)]
        except Exception as error:
            raise ReverieError(
                f"The env's factory or options cannot be sent to a worker: {error}."
            ) from error
        with ExitStack() as self._closing:
            self.pool = Pool(count, config.worker_timeout, config.worker_restarts)
            self._closing.callback(self.pool.close)
            one, has_goals, cautions = self.pool.ask_all(builds, STARTING_SECONDS)[0]
            for caution in cautions:
                warnings.warn(caution, stacklevel=2)
            self._share_out(one, copies.count(request, one.num_envs, at_least=count), request.device)
            self.pool.ask_all([request_for("take", share) for share in self._shares], STARTING_SECONDS)
            if has_goals:
                # Hindsight replay calls a goal env's functions in the learner.
                local = copies.build()
                self._closing.callback(local.close)
                self.spec: Spec = replace(self.spec, goals=goal_functions(local))
            self._closing = self._closing.pop_all()
        self._builds = builds
        self._prepare_for_restarts()

    def _share_out(self, one: Spec, simulators: int, device: torch.device) -> None:
        config = self.config
        seats = one.num_envs
        self.spec = replace(one, num_envs=simulators * seats, device=device, info_keys=config.log_info)
        block, self.arrays = memory.create(self.spec, config.action_masks)
        self._closing.callback(Finalize(self, block.unlink, exitpriority=5))
        on_cpu = replace(self.spec, device=torch.device("cpu"))
        parts = np.array_split(range(simulators), len(self.pool.workers))
        self._shares = [
            Share(range(part[0], part[-1] + 1), seats, on_cpu, config.action_masks, block.name)
            for part in parts
        ]
        self._worker_of_slot = np.repeat(range(len(parts)), [len(part) * seats for part in parts])

    def _prepare_for_restarts(self) -> None:
        self.pool.preparation = partial(_preparation, self._builds, self._shares, self._seed)

    def follow(self, status: Status) -> None:
        self.pool.status = status

    def reset(self, seed: int) -> Step:
        with self._in_use():
            self.pool.wait_for_all()
            self._seed = seed
            self._prepare_for_restarts()
            self.arrays.episode[:] = -1
            self.pool.ask_all([request_for("abandon", seed)] * len(self._shares))
            return self._tick()

    def step(self, action: Tree) -> Step:
        with self._in_use():
            # A worker that is still busy has yet to read its actions.
            self.arrays.put_actions(action, self._at_rest())
            return self._tick()

    def close(self) -> None:
        self._broken = True
        # The block cannot be unmapped while an array points into it.
        vars(self).pop("arrays", None)
        self._closing.close()

    def _at_rest(self) -> np.ndarray:
        return np.array([not worker.owed for worker in self.pool.workers])[self._worker_of_slot]

    def _tick(self) -> Step:
        pool = self.pool
        until = time.monotonic() + PATIENCE_SECONDS
        while True:
            for worker in pool.workers:
                if not worker.owed:
                    worker.ask(TICK, pool.timeout)
            if self.config.wait == "all":
                pool.wait_for_all()
                return self.arrays.step()
            pool.wait_for_any(until)
            ready = self._at_rest() & self.arrays.ready
            if ready.any() or time.monotonic() >= until:
                return replace(self.arrays.step(), ready=torch.from_numpy(ready).to(self.spec.device))

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """After an error, nobody knows which results have been shown."""
        if self._broken:
            raise ReverieError("This env is closed, or one of its workers has failed. Make a new one.")
        self._broken = True
        yield
        self._broken = False

    def state_dict(self) -> State:
        state: State = {"seed": self._seed, "live": False}
        if self.config.wait == "all" and not self._broken:
            with self._in_use():
                replies = self.pool.ask_all([request_for("logs")] * len(self._shares))
            return state | {"logs": [log for reply in replies for log in reply]}
        numbers = self.arrays.episode[:: self._shares[0].seats].tolist()
        logs = [vars(EpisodeLog(number, over=False)) | {"actions": b""} for number in numbers]
        cause = "a worker had failed" if self._broken else "with wait='any' the workers run ahead of a save"
        return state | {"logs": logs, "unlogged": cause}

    def load_state_dict(self, state: State) -> None:
        self._seed = state["seed"]
        self._prepare_for_restarts()
        parts = [[state["logs"][index] for index in share.simulators] for share in self._shares]
        requests = [request_for("restore", self._seed, logs, obstacle_to_replay(state)) for logs in parts]
        with self._in_use():
            # A replay takes as long as its episode did.
            longest = max(sum(log["length"] for log in logs) for logs in parts)
            replies = self.pool.ask_all(requests, (self.config.worker_timeout or 0) * longest)
        warn_of_abandoned([cause for reply in replies for cause in reply])


def _preparation(builds: list[bytes], shares: list[Share], seed: int, worker: Worker) -> list[bytes]:
    return [builds[worker.index], request_for("take", shares[worker.index]), request_for("abandon", seed)]

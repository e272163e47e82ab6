"""The CPU back end: each thread takes a run of consoles, without the GIL."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload

from . import cpu, dispatch, jobs
from .backend import Job
from .memory import Records
from .portable import cached, register

# Nothing allocates, so reference counts would only cost time.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}

register(
    overload,
    "the CPU",
    {cpu.run_decoded: dispatch.run_decoded},
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    **OPTIONS,
)


def _play(start: int, stop: int, worker: int, arguments: tuple[Any, ...]) -> None:
    for index in range(start, stop):
        jobs.play(index, worker, arguments)


def _step(start: int, stop: int, worker: int, arguments: tuple[Any, ...]) -> None:
    for index in range(start, stop):
        jobs.step(index, worker, arguments)


KERNELS: dict[Job, Any] = {
    job: cached(numba.njit, loop, nogil=True, **OPTIONS)
    for job, loop in [(jobs.play, _play), (jobs.step, _step)]
}


@cache
def _helpers(threads: int, process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so it needs a pool of its own."""
    return ThreadPoolExecutor(threads, "atari")


class OnThreads:
    def __init__(self, threads: int) -> None:
        self.threads = threads

    def workers(self, count: int) -> int:
        return min(count, self.threads)

    def empty(self, shape: Sequence[int], dtype: type[np.generic]) -> torch.Tensor:
        # NumPy asks for huge pages, which makes a large fresh array cheap to touch.
        return torch.from_numpy(np.empty(shape, dtype))

    def share(self, memory: Records | torch.Tensor) -> Any:
        if isinstance(memory, Records):
            return memory.raw.numpy().reshape(-1).view(memory.dtype)
        return memory.numpy()

    def launch(self, job: Job, count: int, arguments: tuple[Any, ...]) -> None:
        kernel = KERNELS[job]
        if not kernel.overloads:
            # Compile on this thread, where Ctrl-C is heard.
            kernel(0, 0, 0, arguments)
        workers = self.workers(count)
        bounds = [count * worker // workers for worker in range(workers + 1)]
        others = [
            _helpers(self.threads, os.getpid()).submit(
                kernel, bounds[worker], bounds[worker + 1], worker, arguments
            )
            for worker in range(1, workers)
        ]
        try:
            kernel(0, bounds[1], 0, arguments)
        finally:
            for other in others:
                other.result()

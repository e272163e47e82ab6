"""The CUDA back end: a thread for each console, on PyTorch's memory and stream."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import cuda
from numba.cuda.extending import overload

from . import jobs
from .backend import Job
from .memory import Records
from .portable import cached, register

register(overload, "CUDA", {})


def play_kernel(count: int, arguments: tuple[Any, ...]) -> None:
    index = cuda.grid(1)
    if index < count:
        jobs.play(index, index, arguments)


def step_kernel(count: int, arguments: tuple[Any, ...]) -> None:
    index = cuda.grid(1)
    if index < count:
        jobs.step(index, index, arguments)


KERNELS: dict[Job, Any] = {
    job: cached(cuda.jit, kernel) for job, kernel in [(jobs.play, play_kernel), (jobs.step, step_kernel)]
}


class OnCuda:
    def __init__(self, device: torch.device, consoles_per_block: int) -> None:
        self.device = device
        self.consoles_per_block = consoles_per_block

    def workers(self, count: int) -> int:
        return count

    def empty(self, shape: Sequence[int], dtype: type[np.generic]) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device=self.device)

    def share(self, memory: Records | torch.Tensor) -> Any:
        with self._selected():
            if isinstance(memory, Records):
                return cuda.as_cuda_array(memory.raw.view(-1), sync=False).view(memory.dtype)
            return cuda.as_cuda_array(memory, sync=False)

    def launch(self, job: Job, count: int, arguments: tuple[Any, ...]) -> None:
        blocks = -(-count // self.consoles_per_block)
        with self._selected(), warnings.catch_warnings():
            # Numba would warn of every batch under 128 blocks.
            warnings.filterwarnings("ignore", ".*Grid size")
            KERNELS[job][blocks, self.consoles_per_block, self._stream()](count, arguments)

    def _selected(self) -> Any:
        return cuda.gpus[self.device.index or 0]

    def _stream(self) -> Any:
        handle = torch.cuda.current_stream(self.device).cuda_stream
        return cuda.external_stream(handle) if handle else 0

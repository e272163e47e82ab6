"""The CUDA back end: a thread for each console, on PyTorch's memory and stream."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from . import cpu, jobs
from .backend import Job
from .cuda_import import cuda, overload
from .memory import Records
from .observation import show_pixel
from .portable import cached, register

PIXELS_PER_BLOCK = 128

register(overload, "CUDA", {cpu.run: cpu.run_line_by_line})


def play_kernel(count: int, arguments: tuple[Any, ...]) -> None:
    index = cuda.grid(1)
    if index < count:
        jobs.play(index, index, arguments)


def emulate_kernel(count: int, arguments: tuple[Any, ...]) -> None:
    index = cuda.grid(1)
    if index < count:
        jobs.emulate(index, index, arguments)


def show_kernel(pixels: int, arguments: tuple[Any, ...]) -> None:
    place = cuda.blockIdx.y * PIXELS_PER_BLOCK + cuda.threadIdx.x
    if place < pixels:
        show_pixel(cuda.blockIdx.x, place, arguments)


KERNELS: dict[Job, Any] = {
    job: cached(cuda.jit, kernel) for job, kernel in [(jobs.play, play_kernel), (jobs.step, emulate_kernel)]
}
SHOW = cached(cuda.jit, show_kernel)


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
            stream = self._stream()
            KERNELS[job][blocks, self.consoles_per_block, stream](count, arguments)
            if job is jobs.step:
                pixels = arguments[jobs.STACKS].shape[2]
                SHOW[(count, -(-pixels // PIXELS_PER_BLOCK)), PIXELS_PER_BLOCK, stream](pixels, arguments)

    def _selected(self) -> Any:
        return cuda.gpus[self.device.index or 0]

    def _stream(self) -> Any:
        handle = torch.cuda.current_stream(self.device).cuda_stream
        return cuda.external_stream(handle) if handle else 0

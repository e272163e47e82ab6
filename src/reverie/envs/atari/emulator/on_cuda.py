"""The CUDA back end: a thread for each console, on PyTorch's memory and stream."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import types

from . import cpu, jobs
from .backend import Job
from .cuda_import import cuda, intrinsic, overload
from .memory import Records
from .observation import show_pixel
from .portable import MARKED, cached, register

PIXELS_PER_BLOCK = 128


@intrinsic
def _forbid_inlining(typing_context: Any) -> tuple[Any, Any]:
    def mark(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")

    return types.none(), mark


def _kept_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """NVVM would copy every function into its callers, which makes a megabyte of code."""
    body = cuda.jit(function, device=True, forceinline=True)

    def called(*arguments: Any) -> Any:
        _forbid_inlining()
        return body(*arguments)

    return called


STAND_INS = {function: _kept_apart(function) for function, is_inlined in MARKED.items() if not is_inlined}
register(overload, "CUDA", STAND_INS | {cpu.run: cpu.run_line_by_line})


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


# There is nothing to link with, so optimising at link time would only compile it all twice.
KERNELS: dict[Job, Any] = {
    job: cached(cuda.jit, kernel, lto=False)
    for job, kernel in [(jobs.play, play_kernel), (jobs.step, emulate_kernel)]
}
SHOW = cached(cuda.jit, show_kernel, lto=False)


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

"""Choosing a device and a number of threads, and asking how much memory is free."""

import gc
import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from reverie.core.errors import ReverieError, first_line, unknown, warn

DEVICES = ("auto", "cpu", "cuda", "mps", "npu")
ACCELERATORS = ("cuda", "npu")
"""The devices with a memory of their own."""
CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def resolve_device(name: str | torch.device) -> torch.device:
    """`auto` is CUDA where there is a GPU that PyTorch can compute on, else the CPU."""
    text = str(name).lower()
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() and _gpu_works() else "cpu"
    match = re.fullmatch(r"(cpu|cuda|mps|npu)(?::(\d+))?", text)
    if match is None:
        raise unknown("device", name, DEVICES, "A GPU is picked as in cuda:1.")
    kind, index = match[1], int(match[2] or 0)
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "npu" and importlib.util.find_spec("torch_npu") is not None:
        importlib.import_module("torch_npu")
    present = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if present is not None and present.type == kind else 0
    if index >= count:
        raise ReverieError(
            f"The device '{name}' is not available: PyTorch {torch.__version__} finds "
            f"{count} {kind} devices here. Use device 'cpu' or 'auto'."
        )
    return torch.device(kind, index)


def try_computing(device: torch.device) -> None:
    """A GPU that this build of PyTorch has no kernels for fails only once it computes."""
    ones = torch.ones(2, 2, device=device)
    (ones @ ones).cpu()


@cache
def _gpu_works() -> bool:
    try:
        try_computing(torch.device("cuda", 0))
    except RuntimeError as error:
        cause = first_line(error)
        warn(f"The CPU is used, as PyTorch cannot compute on the GPU: {cause}. `reverie doctor` says more.")
        return False
    return True


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "npu") else torch.float64


def has_bf16(device: torch.device) -> bool:
    """Whether the processor computes in bf16. Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def allowing_tf32(device: torch.device, allowed: bool) -> Iterator[None]:
    """TF32 keeps 10 bits of each factor in CUDA's matrix products and convolutions."""
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    before = [switch.fp32_precision for switch in switches]

    def choose(products: str, convolutions: str, recurrences: str, on_cpu: str) -> None:
        # The compiler and the exporter still read the older switches, which raise if the two kinds disagree.
        lowered = "medium" if on_cpu == "bf16" else "high"
        torch.set_float32_matmul_precision(lowered if products == "tf32" else "highest")
        backends.cudnn.allow_tf32 = convolutions == "tf32"
        for switch, precision in zip(switches, (products, convolutions, recurrences, on_cpu), strict=True):
            switch.fp32_precision = precision

    on_cuda = "tf32" if allowed else "ieee"
    choose(on_cuda, on_cuda, on_cuda, "ieee")
    try:
        yield
    finally:
        choose(*before)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory the host need not wait for the copy. PyTorch keeps and reuses those buffers."""
    if tensor.is_cpu and device.type in ACCELERATORS:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def without_autocast(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(tensor.device.type, enabled=False) if is_autocasting(tensor) else nullcontext()


@contextmanager
def in_fp32(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False), allowing_tf32(device, False):
        yield


def is_autocasting(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def usable_cores() -> int:
    """The cores that this process may run on, which a cluster job limits by affinity."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_this_thread() -> AbstractContextManager[None]:
    """For copies between native calls. PyTorch's threads would spin on those calls' cores for long after."""
    return using_threads(1)


@contextmanager
def without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Stop glibc from handing each update's activations back to the kernel, only to fault them in again.

    It raises its own thresholds to the largest mapped block that was freed, up to 32 MiB (mallopt(3)).
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def free_memory(device: torch.device) -> int:
    """Bytes that can still be used on `device`."""
    if device.type in ACCELERATORS:
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return int(module.mem_get_info(device)[0] + cached)
    free = psutil.virtual_memory().available
    limit = CONTAINER_MEMORY_LIMIT.read_text().strip() if CONTAINER_MEMORY_LIMIT.exists() else "max"
    return min(free, int(limit)) if limit.isdigit() else free


def check_fits(size: int, device: torch.device, what: str, fix: str) -> None:
    free = free_memory(device)
    if size > free:
        raise ReverieError(
            f"{what} needs {size / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} GB are free "
            f"on {device}. {fix}"
        )


@contextmanager
def refusing_overflow() -> Iterator[None]:
    """What a network's activations take is known only once they are asked for."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        # PyTorch's first sentences give the size that was asked for, and what was free.
        sizes = ". ".join(str(error).split(". ")[:3])
        raise ReverieError(
            f"{sizes}. Lower batch_size, num_envs or rollout_steps, or set storage_device to 'cpu'."
        ) from error

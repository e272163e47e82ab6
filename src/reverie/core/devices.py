"""Choosing a device and a number of threads, and asking how much memory is free."""

import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from reverie.core.errors import ReverieError, unknown

DEVICES = ("auto", "cpu", "cuda", "mps", "npu")
CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def resolve_device(name: str | torch.device) -> torch.device:
    """`auto` is CUDA where there is a card, else the CPU."""
    text = str(name).lower()
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    match = re.fullmatch(r"(cpu|cuda|mps|npu)(?::(\d+))?", text)
    if match is None:
        raise unknown("device", name, DEVICES, "A card is picked as in cuda:1.")
    kind, index = match[1], int(match[2] or 0)
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "npu" and importlib.util.find_spec("torch_npu") is not None:
        importlib.import_module("torch_npu")
    backend = getattr(torch, kind, None)
    count = backend.device_count() if backend is not None and backend.is_available() else 0
    if index >= count:
        raise ReverieError(
            f"The device '{name}' is not available: PyTorch {torch.__version__} finds "
            f"{count} {kind} devices here. Use device 'cpu' or 'auto'."
        )
    return torch.device(kind, index)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "npu") else torch.float64


def has_bf16(device: torch.device) -> bool:
    """Whether the processor computes in bf16. Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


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


def keep_freed_memory() -> None:
    """Stop glibc from handing each update's activations back to the kernel, only to fault them in again.

    It raises its own thresholds to the largest mapped block that was freed, up to 32 MiB (mallopt(3)).
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def free_memory(device: torch.device) -> int:
    """Bytes that can still be used on `device`."""
    if device.type in ("cuda", "npu"):
        return int(torch.get_device_module(device).mem_get_info(device)[0])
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

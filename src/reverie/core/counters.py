"""A run's `Status` as tensors on the same memory, for loops that run without Python."""

import math

import torch
from torch import Tensor

from reverie.compile.control import keep_fresh
from reverie.core.status import Status


class Counters:
    """They lie on the CPU, whatever the run's device, since they decide what is launched.

    With a `device` they are copies there, which `fetch` brings up to date.
    """

    def __init__(self, status: Status, device: torch.device | None = None) -> None:
        self._status = status
        counts = torch.frombuffer(status.counts, dtype=torch.int64)
        limits = torch.frombuffer(status.limits, dtype=torch.float64)
        self._originals = (counts, limits)
        if device is not None:
            counts, limits = counts.to(device, copy=True), limits.to(device, copy=True)
        self._copies = (counts, limits)
        self.steps, self.episodes, self.updates, self._is_stopping = counts
        self._seconds, self._pause_at, self._total_steps, self._total_seconds, self._cycle_ends = limits

    def fetch(self) -> None:
        self._status.read_clock()
        for copy, original in zip(self._copies, self._originals, strict=True):
            copy.copy_(original, non_blocking=True)

    @property
    def seconds(self) -> Tensor:
        keep_fresh(self._status.read_clock)
        return self._seconds

    @property
    def progress(self) -> Tensor:
        by_steps = self._total_steps < math.inf
        fraction = torch.where(by_steps, self.steps / self._total_steps, self.seconds / self._total_seconds)
        return fraction.clamp(max=1)

    @property
    def paused(self) -> Tensor:
        return (
            (self.steps >= self._pause_at) | (self._is_stopping > 0) | (self.seconds >= self._total_seconds)
        )

    @property
    def has_had_its_time(self) -> Tensor:
        """Whether a cycle has lasted as long as it may."""
        return self.seconds >= self._cycle_ends

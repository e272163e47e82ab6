"""What runs the jobs. Numba is imported only once one is opened."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from .memory import Records

Job = Callable[[int, int, tuple[Any, ...]], None]


class Backend(Protocol):
    def workers(self, count: int) -> int:
        """How many sets of scratch memory a job on `count` consoles needs."""

    def empty(self, shape: Sequence[int], dtype: type[np.generic]) -> torch.Tensor: ...

    def share(self, memory: Records | torch.Tensor) -> Any:
        """The same memory, as a kernel takes it."""

    def launch(self, job: Job, count: int, arguments: tuple[Any, ...]) -> None: ...


def backend_for(device: torch.device, threads: int, consoles_per_block: int) -> Backend:
    if device.type == "cuda":
        from .on_cuda import OnCuda

        return OnCuda(device, consoles_per_block)
    from .on_threads import OnThreads

    return OnThreads(threads)

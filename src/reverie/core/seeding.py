"""Child seeds, and the process-wide random generators that agents and users' code draw from."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from reverie.compile.control import needs_python


def child_seed(seed: int, *keys: int | str) -> int:
    """An independent seed for each path of keys. It has 31 bits, which every simulator accepts."""
    path = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0] >> 1)


class GlobalGenerators:
    """The default generators of Python, NumPy, and PyTorch on the CPU and on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)

    def seed(self, seed: int) -> None:
        random.seed(child_seed(seed, "python"))
        np.random.seed(child_seed(seed, "numpy"))
        torch.default_generator.manual_seed(child_seed(seed, "torch"))
        if self._accelerator is not None:
            fresh = torch.Generator(self.device).manual_seed(child_seed(seed, "device"))
            self._accelerator.set_rng_state(fresh.get_state(), self.device)

    def state_dict(self) -> dict[str, Any]:
        numpy_state: Any = np.random.get_state()
        state = {
            "python": random.getstate(),
            "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
            "cpu": torch.get_rng_state(),
        }
        if self._accelerator is not None:
            state[self.device.type] = self._accelerator.get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self._accelerator is not None and self.device.type in state:
            self._accelerator.set_rng_state(state[self.device.type], self.device)


@contextmanager
def forked(device: torch.device, seed: int | None = None) -> Iterator[GlobalGenerators]:
    """Run a block, seeded or not, and leave the global generators as they were."""
    needs_python("it swaps the random generators")
    generators = GlobalGenerators(device)
    before = generators.state_dict()
    if seed is not None:
        generators.seed(seed)
    try:
        yield generators
    finally:
        generators.load_state_dict(before)

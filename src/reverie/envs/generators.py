"""A private copy of the process-wide random generators, which takes their place in about a microsecond.

Through their own methods a swap takes 250 µs, which is ten steps of a small env. So the numbers are copied
from where each generator keeps them. Those places are found by marking them, and hold no pointer.
"""

import ctypes
import random
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from reverie.core.seeding import child_seed

CPU = torch.device("cpu")
# 624 words, and the position among them.
TWISTER_BYTES = 625 * 4
# Normal numbers are made in pairs. The second waits as a double and a flag.
SPARE_BYTES = 16
MARKER = 0x0123456789ABCDEF
T = TypeVar("T")
_NUMPY: Any = np.random.bit_generator


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _place_of_numpy_spare() -> int:
    probe: Any = np.random.RandomState(0)
    probe.set_state(("MT19937", [1] * 624, 0, 1, float(MARKER)))
    return ctypes.string_at(id(probe), type(probe).__basicsize__).index(struct.pack("d", MARKER)) - 8


def _place_of_torch_engine() -> tuple[int, int]:
    """In CPUGeneratorImpl, from the seed to the spare double that is its last member."""
    probe: Any = torch.Generator().manual_seed(MARKER)
    start = ctypes.string_at(probe._cdata, 256).index(struct.pack("Q", MARKER))
    first = torch.empty((), dtype=torch.float64, device=CPU).normal_(generator=probe)
    engine = ctypes.string_at(probe._cdata + start, TWISTER_BYTES + 44)
    spare = float(first.normal_(generator=probe))
    return start, engine.index(struct.pack("d", spare)) + SPARE_BYTES


NUMPY_SPARE = _place_of_numpy_spare()
TORCH_START, TORCH_BYTES = _place_of_torch_engine()


def _places(python: Any, numpy: Any, generator: Any) -> dict[str, memoryview]:
    places = {
        # CPython's RandomObject has nothing else after its header.
        "python": _memory(id(python) + object.__basicsize__, TWISTER_BYTES),
        "torch": _memory(generator._cdata + TORCH_START, TORCH_BYTES),
        "numpy spare": _memory(id(numpy) + NUMPY_SPARE, SPARE_BYTES),
    }
    if type(numpy._bit_generator) is np.random.MT19937:
        places["numpy"] = _memory(numpy._bit_generator.ctypes.state_address, TWISTER_BYTES)
    return places


class Generators:
    """The states of `random`, `np.random` and PyTorch. `install` lends them to the process."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        numpy: Any = np.random.rand.__self__  # type: ignore[attr-defined]
        self._keeps_alive = numpy._bit_generator
        shared = _places(self._python, numpy, torch.default_generator)
        self._own = {name: memoryview(bytearray(place)) for name, place in shared.items()}
        self._pairs = [(place, self._own[name]) for name, place in shared.items()]
        self._python_spare = None
        self._device = device
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)

    def take(self) -> None:
        """Copy the states that the process has now."""
        for shared, own in self._pairs:
            own[:] = shared
        self._python_spare = self._python.gauss_next
        if self._accelerator is not None:
            self._on_device = self._accelerator.get_rng_state(self._device)

    def install(self) -> None:
        for shared, own in self._pairs:
            shared[:] = own
        self._python.gauss_next = self._python_spare
        if self._accelerator is not None:
            self._accelerator.set_rng_state(self._on_device, self._device)


class SeededGenerators(Generators):
    """Those of one env."""

    def __init__(self, seed: int, device: torch.device = CPU) -> None:
        super().__init__(device)
        self.seed = seed
        seeds = random.Random(child_seed(seed, "globals"))
        python = random.Random(seeds.getrandbits(64))
        numpy = np.random.RandomState(seeds.getrandbits(32))
        generator = torch.Generator().manual_seed(seeds.getrandbits(63))
        seeded = _places(python, numpy, generator)
        for name, own in self._own.items():
            own[:] = seeded[name]
        if self._accelerator is not None:
            self._on_device = torch.Generator(device).manual_seed(seeds.getrandbits(63)).get_state()
        self._as_seeded = self._states()

    def state(self) -> tuple[int, dict[str, Any]]:
        """The seed, and the states of those that the env has drawn from since."""
        states = self._states()
        return self.seed, {name: state for name, state in states.items() if state != self._as_seeded[name]}

    @classmethod
    def from_state(cls, state: Any, device: torch.device = CPU) -> "SeededGenerators":
        generators = cls(state[0], device)
        generators._load(state[1])
        return generators

    def _load(self, drawn: dict[str, Any]) -> None:
        states = self._as_seeded | drawn
        for name, own in self._own.items():
            # Another build may lay its state out otherwise. The replay then differs, and says so.
            own[:] = states[name] if len(states[name]) == len(own) else self._as_seeded[name]
        self._python_spare = states["python spare"]
        if self._accelerator is not None:
            self._on_device = torch.from_numpy(np.frombuffer(states[self._device.type], np.uint8).copy())

    def _states(self) -> dict[str, Any]:
        states: dict[str, Any] = {name: own.tobytes() for name, own in self._own.items()}
        states["python spare"] = self._python_spare
        if self._accelerator is not None:
            states[self._device.type] = self._on_device.numpy().tobytes()
        return states


class Entropy:
    """Repeatable runs for an env that hands its reset's `seed` to a generator even where that is None.

    In such a reset, `default_rng(None)` and `random.seed(None)` get numbers from the run's seed.
    An env that asks for fresh entropy although it is given a seed wants it, and gets it.
    """

    def __init__(self) -> None:
        self._wants_fresh = False
        self._key: tuple[int, ...] | None = None
        self._source: random.Random | None = None

    def during(self, reset: Callable[[int | None], T], seed: int | None, key: tuple[int, ...]) -> T:
        """`key` tells this reset from all others."""
        self._key = key if seed is None and not self._wants_fresh else None
        self._source = None
        before = seed_any, seed_global, _ = random.Random.seed, random.seed, _NUMPY.randbits
        random.Random.seed = lambda own, a=None, version=2: seed_any(own, self._seed(a), version)  # type: ignore[method-assign,assignment]
        random.seed = lambda a=None, version=2: seed_global(self._seed(a), version)
        _NUMPY.randbits = self._draw
        try:
            return reset(seed)
        finally:
            random.Random.seed, random.seed, _NUMPY.randbits = before  # type: ignore[method-assign]

    def _seed(self, given: Any) -> Any:
        return self._draw(128) if given is None else given

    def _draw(self, bits: int) -> int:
        if self._key is None:
            self._wants_fresh = True
            return random.SystemRandom().getrandbits(bits)
        self._source = self._source or random.Random(str(self._key))
        return self._source.getrandbits(bits)

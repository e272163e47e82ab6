"""Repeatable runs for an env that hands its reset's `seed` to a generator even where that is None."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_NUMPY: Any = np.random.bit_generator


class Entropy:
    """In such a reset, `default_rng(None)` and `random.seed(None)` get numbers from the run's seed.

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

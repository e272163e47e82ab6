"""The slots' arrays in one block of shared memory."""

import shutil
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np

from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.envs.step_arrays import SlotArrays

CACHE_LINE = 64
LINUX_SHARED_MEMORY = Path("/dev/shm")


class Block(SharedMemory):
    def __del__(self) -> None:
        # Arrays that outlive the block keep its memory mapped, which is all that they need.
        with suppress(BufferError, OSError):
            self.close()


def create(spec: Spec, action_masks: bool) -> tuple[Block, SlotArrays]:
    sizes = []

    def measure(array: np.ndarray) -> np.ndarray:
        sizes.append(_padded(array))
        return array

    SlotArrays(spec, action_masks, measure)
    _check_room(sum(sizes))
    block = Block(create=True, size=sum(sizes))
    return block, _arrays_in(block, spec, action_masks, fills=True)


def attach(name: str, spec: Spec, action_masks: bool) -> tuple[Block, SlotArrays]:
    block = Block(name)
    return block, _arrays_in(block, spec, action_masks, fills=False)


def _arrays_in(block: Block, spec: Spec, action_masks: bool, fills: bool) -> SlotArrays:
    """Every process places the same arrays in the same order."""
    offset = 0

    def allocate(array: np.ndarray) -> np.ndarray:
        nonlocal offset
        assert block.buf is not None
        shared = np.frombuffer(block.buf, array.dtype, array.size, offset).reshape(array.shape)
        offset += _padded(array)
        if fills:
            shared[...] = array
        return shared

    return SlotArrays(spec, action_masks, allocate)


def _padded(array: np.ndarray) -> int:
    return (array.nbytes // CACHE_LINE + 1) * CACHE_LINE


def _check_room(size: int) -> None:
    """Linux hands out a block that is too large, and kills the process that touches its end."""
    free = shutil.disk_usage(LINUX_SHARED_MEMORY).free if LINUX_SHARED_MEMORY.is_dir() else size
    if size > free:
        raise ReverieError(
            f"The workers need {size / 1e6:,.0f} MB of shared memory, but {LINUX_SHARED_MEMORY} has "
            f"{free / 1e6:,.0f} MB free. Use fewer slots or, in Docker, raise --shm-size."
        )

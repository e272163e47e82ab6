"""What the TIA's drawing looks up in place of working it out. Bit 0 is always the leftmost pixel."""

from functools import cache

import numpy as np

from .records import LAYOUTS, LINE_CYCLES, SIDE, WIDTH
from .registers import USED_BITS

COPIES = ((0,), (0, 16), (0, 32), (0, 16, 32), (0, 64), (0,), (0, 32, 64), (0,))
SCALES = (1, 1, 1, 1, 1, 2, 1, 4)
NOTHING = 63
MISSED, ABOUT_TO_START, BEING_DRAWN = range(3)


@cache
def tables() -> dict[str, np.ndarray]:
    """By the names of the game record's fields."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    byte_masks = (255 * bits).view(np.int64).ravel()
    weights = area_weights(WIDTH)
    first_columns = np.minimum((weights > 0).argmax(1), WIDTH - 3)
    return {
        "used_bits": np.array([USED_BITS.get(register, 0) for register in range(64)]),
        "reversed": np.packbits(bits, axis=1).ravel(),
        "byte_masks": byte_masks,
        "cell_masks": byte_masks[[0x00, 0x0F, 0xF0, 0xFF]],
        "shifts": np.concatenate([np.tile(_shifts(layout), 2) for layout in range(LAYOUTS)]),
        "footprints": np.concatenate([_footprints(layout) for layout in range(LAYOUTS)]),
        "stretched": np.concatenate(
            [_shapes(pixels, scale) for scale in (1, 2, 4) for pixels in (bits[:, ::-1], bits)]
        ),
        "overtaking": np.concatenate([_overtaking(size) for size in range(8)]),
        "motions": np.array([_motion(cycle, value) for cycle in range(LINE_CYCLES) for value in range(16)]),
        "first_columns": first_columns,
        "column_weights": np.take_along_axis(weights, first_columns[:, None] + np.arange(3), 1).ravel(),
    }


def area_weights(size: int) -> np.ndarray:
    """`[84, size]` whole numbers: how much of each pixel lies in each pixel of the small picture."""
    owners = np.eye(SIDE, dtype=np.int64).repeat(size, axis=1)
    return owners.reshape(SIDE, size, SIDE).sum(2) // np.gcd(size, SIDE)


def _copies(layout: int) -> list[range]:
    """The pixels of each copy, counted from the object's position. A wide one starts a pixel late."""
    hidden, size = divmod(layout, 8)
    scale = SCALES[size]
    starts = [offset + (scale > 1) for offset in COPIES[size][hidden:]]
    return [range(start, start + 8 * scale) for start in starts]


def _shifts(layout: int) -> np.ndarray:
    """By a group's distance from the position: the shift that brings its 8 pixels to a shape's low byte."""
    shifts = np.full(WIDTH, NOTHING)
    for copy in _copies(layout):
        for distance in range(copy.start - 7, copy.stop):
            shifts[distance % WIDTH] = distance - copy.start + 8
    return shifts


def _footprints(layout: int) -> np.ndarray:
    """By position: a bit for each cell that the object can cover."""
    pixels = np.array([pixel for copy in _copies(layout) for pixel in copy], np.int64)
    cells = (np.arange(WIDTH)[:, None] + pixels) % WIDTH // 4
    return np.bitwise_or.reduce(1 << cells, axis=1)


def _shapes(pixels: np.ndarray, scale: int) -> np.ndarray:
    """By graphics byte: its pixels at that width, after 8 empty ones."""
    return pixels.repeat(scale, axis=1) @ (1 << np.arange(8, 8 + 8 * scale))


def _overtaking(size: int) -> np.ndarray:
    """By how far a player is moved: what the beam is doing with its copies at that moment."""
    cases = np.full(WIDTH, MISSED)
    for offset in COPIES[size]:
        cases[offset : offset + 4] = ABOUT_TO_START
        cases[offset + 4 : offset + 4 + 8 * SCALES[size]] = BEING_DRAWN
    return cases


def _motion(cycle: int, value: int) -> int:
    """How far to the right, modulo the line, an HMOVE at that cycle moves an object."""
    pulses = value ^ 8
    if cycle == 75:
        return (8 - pulses) % WIDTH
    if cycle <= 20:
        return (8 - min(pulses, (70 - 3 * cycle) // 4)) % WIDTH
    return -max(0, pulses - (222 - 3 * cycle) // 4) % WIDTH

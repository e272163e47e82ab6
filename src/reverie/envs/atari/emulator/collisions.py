"""The TIA's 15 collision latches.

A group's pixels are packed a byte for each object. Byte i of `touches[d]` gathers those that object i shared
with object i + d.
"""

from .objects import pixels_of, playfield_pixels
from .portable import compiled, inlined
from .records import BALL, MISSILE_0, MISSILE_1, MOVABLE, PLAYER_0, PLAYER_1, PLAYFIELD, Console, Game


@inlined
def crowded_cells(console: Console) -> int:
    """The cells in which two objects may meet."""
    once = console.cells[PLAYFIELD]
    twice = 0
    for thing in range(MOVABLE):
        twice |= once & console.cells[thing]
        once |= console.cells[thing]
    return twice


@compiled
def latch(console: Console, game: Game, cells: int, left: int, right: int) -> None:
    """Look for collisions in those cells, at the pixels from `left` up to `right`."""
    group = left >> 3
    cells >>= 2 * group
    while cells:
        if cells & 3:
            x = 8 * group
            inside = (0xFF << max(left - x, 0)) & (0xFF >> max(x + 8 - right, 0))
            packed = (playfield_pixels(console, group) & inside) << (8 * PLAYFIELD)
            for thing in range(MOVABLE):
                packed |= (pixels_of(console, game, thing, x) & inside) << (8 * thing)
            for distance in range(1, MOVABLE + 1):
                console.touches[distance] |= packed & (packed >> (8 * distance))
        cells >>= 2
        group += 1


@inlined
def clear_latches(console: Console) -> None:
    for distance in range(MOVABLE + 1):
        console.touches[distance] = 0


@inlined
def read_latches(console: Console, register: int) -> int:
    """Bits 7 and 6 of CXM0P to CXPPMM."""
    number = register & 1
    if register < 2:
        high = _met(console, 1 - number, MISSILE_0 + number)
        low = _met(console, number, MISSILE_0 + number)
    elif register < 6:
        high = _met(console, register - 2, PLAYFIELD)
        low = _met(console, register - 2, BALL)
    elif register == 6:
        high = _met(console, BALL, PLAYFIELD)
        low = 0
    else:
        high = _met(console, PLAYER_0, PLAYER_1)
        low = _met(console, MISSILE_0, MISSILE_1)
    return (high << 7) | (low << 6)


@inlined
def _met(console: Console, first: int, second: int) -> int:
    return 1 if (console.touches[second - first] >> (8 * first)) & 0xFF else 0

"""From two grey screens to the small picture that an agent sees."""

from typing import Any

import numpy as np

from .palette import GREY
from .portable import compiled, inlined, int64
from .records import HEIGHT, SIDE, WIDTH, Canvas, Game
from .tables import area_weights

AREA = 200
"""The weights of one small pixel add up to this: 5 down, times 40 across."""


def shrink_screen(screen: np.ndarray) -> np.ndarray:
    """The picture of one screen of palette values, as `shrink` would make it."""
    totals = _DOWN @ GREY[screen].astype(np.float32) @ _ACROSS
    return ((totals + AREA // 2) // AREA).astype(np.uint8)


_DOWN = area_weights(HEIGHT).astype(np.float32)
_ACROSS = area_weights(WIDTH).T.astype(np.float32)


@compiled
def shrink(game: Game, older: Canvas, newer: Canvas, sums: Any, picture: Any) -> None:
    """The mean over each small pixel's area of the brighter screen. `sums` is room for one row."""
    for row in range(SIDE):
        start = SIDE * row
        if _sum_lines(older, newer, sums, row) or row == 0:
            for column in range(SIDE):
                picture[start + column] = _mean_of_columns(game, sums, column)
        else:
            for column in range(SIDE):
                picture[start + column] = picture[start - SIDE + column]


@inlined
def shrunk_pixel(game: Game, older: Canvas, newer: Canvas, place: int) -> int:
    """One pixel of what `shrink` makes."""
    column = place % SIDE
    whole, half = _lines_of(place // SIDE)
    total = AREA // 2
    for part in range(3):
        x = int64(game.first_columns[column]) + part
        total += int64(game.column_weights[3 * column + part]) * _sum_down(older, newer, whole, half, x)
    return total // AREA


@inlined
def _lines_of(row: int) -> tuple[int, int]:
    """A row covers two and a half lines. These are where its two whole ones and its half one start."""
    return WIDTH * (((5 * row + 1) >> 1) & 0xFF), WIDTH * ((5 * (row >> 1) + 2) & 0xFF)


@inlined
def _sum_down(older: Canvas, newer: Canvas, whole: int, half: int, x: int) -> int:
    lines = _brighter(older, newer, whole + x) + _brighter(older, newer, whole + WIDTH + x)
    return 2 * lines + _brighter(older, newer, half + x)


@inlined
def _sum_lines(older: Canvas, newer: Canvas, sums: Any, row: int) -> bool:
    """Returns whether the row differs from the one above."""
    whole, half = _lines_of(row)
    differences = np.uint16(0)
    for x in range(WIDTH):
        total = np.uint16(_sum_down(older, newer, whole, half, x))
        differences = np.uint16(differences | (total ^ sums[x]))
        sums[x] = total
    return bool(differences)


@inlined
def _brighter(older: Canvas, newer: Canvas, index: int) -> int:
    return int64(max(older.pixels[index], newer.pixels[index]))


@inlined
def _mean_of_columns(game: Game, sums: Any, column: int) -> int:
    first = int64(game.first_columns[column])
    total = AREA // 2
    for part in range(3):
        total += int64(game.column_weights[3 * column + part]) * int64(sums[first + part])
    return total // AREA

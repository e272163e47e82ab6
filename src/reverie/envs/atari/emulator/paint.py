"""Painting part of a line, eight pixels at a time."""

from .objects import pixels_of
from .portable import compiled, inlined, int64
from .records import BALL, GROUPS, MISSILE_0, MISSILE_1, PLAYER_0, PLAYER_1, PLAYFIELD, Canvas, Console, Game
from .registers import COLUBK, COLUP0, COLUP1, COLUPF, CTRLPF, VBLANK

SCORE = 2
PRIORITY = 4


@compiled
def paint(console: Console, game: Game, canvas: Canvas, left: int, right: int) -> None:
    """The pixels from `left` up to `right`, with the registers as they stand."""
    first = (left >> 3) & 31
    last = ((right - 1) >> 3) & 31
    row = console.row & 0x1FFF
    before = canvas.words[row + first]
    after = canvas.words[row + last]
    if console.registers[VBLANK] & 2:
        for group in range(first, last + 1):
            canvas.words[row + group] = 0
    else:
        _paint_groups(console, game, canvas, row, first, last)
        if console.hmove_blank and first == 0:
            canvas.words[row] = 0
    earlier = game.byte_masks[(1 << (left & 7)) - 1]
    canvas.words[row + first] = _blend(canvas.words[row + first], before, earlier)
    later = game.byte_masks[(0xFE << ((right - 1) & 7)) & 0xFF]
    canvas.words[row + last] = _blend(canvas.words[row + last], after, later)


@inlined
def _paint_groups(console: Console, game: Game, canvas: Canvas, row: int, first: int, last: int) -> None:
    cells = console.cells
    movable = cells[PLAYER_0] | cells[PLAYER_1] | cells[MISSILE_0] | cells[MISSILE_1] | cells[BALL]
    mode = int64(console.registers[CTRLPF]) & (SCORE | PRIORITY)
    if mode == SCORE | PRIORITY:
        mode = PRIORITY if _any_is_on(console) else SCORE
    background = _ink(console, game, COLUBK)
    left_ink = _ink(console, game, COLUP0 if mode == SCORE else COLUPF)
    right_ink = _ink(console, game, COLUP1 if mode == SCORE else COLUPF)
    playfield = cells[PLAYFIELD] >> (2 * first)
    movable >>= 2 * first
    for group in range(first, last + 1):
        walls = game.cell_masks[playfield & 3]
        word = _blend(background, left_ink if group < GROUPS // 2 else right_ink, walls)
        if movable & 3:
            word = _with_objects(console, game, group, mode, word, walls)
        canvas.words[row + group] = word
        playfield >>= 2
        movable >>= 2


@inlined
def _with_objects(console: Console, game: Game, group: int, mode: int, word: int, walls: int) -> int:
    x = 8 * group
    zeroth = game.byte_masks[pixels_of(console, game, PLAYER_0, x) | pixels_of(console, game, MISSILE_0, x)]
    first = game.byte_masks[pixels_of(console, game, PLAYER_1, x) | pixels_of(console, game, MISSILE_1, x)]
    ball = game.byte_masks[pixels_of(console, game, BALL, x)]
    if mode == PRIORITY:
        zeroth &= ~(walls | ball)
        first &= ~(walls | ball)
    elif mode == SCORE:
        ball &= ~walls
        if group < GROUPS // 2:
            first &= ~walls
    word = _blend(word, _ink(console, game, COLUPF), ball)
    word = _blend(word, _ink(console, game, COLUP1), first)
    return _blend(word, _ink(console, game, COLUP0), zeroth)


@inlined
def _any_is_on(console: Console) -> bool:
    """By its registers, even if no copy of it is shown."""
    shapes = console.shapes
    return shapes[PLAYER_0] | shapes[PLAYER_1] | shapes[MISSILE_0] | shapes[MISSILE_1] | shapes[BALL] != 0


@inlined
def _ink(console: Console, game: Game, register: int) -> int:
    return game.inks[int64(console.registers[register]) & 0xFF]


@inlined
def _blend(under: int, over: int, mask: int) -> int:
    return under ^ ((under ^ over) & mask)

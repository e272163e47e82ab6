"""The beam, which catches up only when a write would change what it draws, or a latch is read.

It moves inside the window of 210 lines alone. Outside it nothing is drawn, and nothing collides.
"""

from .collisions import crowded_cells, latch
from .objects import ABSENT, NORMAL, WIDENED, lay_playfield, missile_shape, place, set_shape
from .paint import paint
from .portable import compiled, inlined, int64
from .records import GROUPS, HBLANK, LINE_CLOCKS, MISSILE_0, WIDTH, Canvas, Console, Game
from .registers import CTRLPF, VBLANK


@inlined
def draw_to(console: Console, game: Game, canvas: Canvas, clock: int) -> None:
    if clock > console.beam:
        _advance(console, game, canvas, clock)


@inlined
def return_to_top(console: Console, game: Game) -> None:
    console.line_start = game.first_line * LINE_CLOCKS
    console.beam = console.line_start + HBLANK
    console.row = 0


@compiled
def _advance(console: Console, game: Game, canvas: Canvas, clock: int) -> None:
    clock = min(clock, game.window_end)
    while console.beam < clock:
        if console.beam == console.line_start + LINE_CLOCKS:
            _start_line(console, game)
        first_pixel = console.line_start + HBLANK
        left = console.beam - first_pixel
        right = min(clock - first_pixel, WIDTH)
        if left < right:
            _cover(console, game, canvas, left, right)
            console.beam = first_pixel + right


@inlined
def _cover(console: Console, game: Game, canvas: Canvas, left: int, right: int) -> None:
    span = (1 << ((right + 3) >> 2)) - (1 << (left >> 2))
    crowded = crowded_cells(console) & span
    if crowded and not console.registers[VBLANK] & 2:
        latch(console, game, crowded, left, right)
    if console.drawing:
        paint(console, game, canvas, left, right)
    if left < 8 <= right:
        console.hmove_blank = 0


@inlined
def _start_line(console: Console, game: Game) -> None:
    console.line_start += LINE_CLOCKS
    console.beam = console.line_start + HBLANK
    console.row += GROUPS
    turns_round = console.reflected ^ (int64(console.registers[CTRLPF]) & 1)
    if turns_round | console.hidden[0] | console.hidden[1] | console.starfield:
        _do_line_work(console, game)


@compiled
def _do_line_work(console: Console, game: Game) -> None:
    console.reflected = int64(console.registers[CTRLPF]) & 1
    lay_playfield(console, game)
    for player in range(2):
        console.hidden[player] = 0
        place(console, game, player, console.positions[player])
    if console.starfield:
        _move_star(console, game)


@inlined
def _move_star(console: Console, game: Game) -> None:
    phase = (console.star_phase + 1) & 3
    console.star_phase = phase
    console.star_look = WIDENED if phase == 1 else ABSENT if phase == 2 else NORMAL
    distance = (18, 33, 0, 17)[phase]
    place(console, game, MISSILE_0, (console.positions[MISSILE_0] - distance) % WIDTH)
    set_shape(console, MISSILE_0, missile_shape(console, 0))

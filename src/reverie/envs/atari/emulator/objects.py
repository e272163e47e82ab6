"""From the TIA's registers to what the beam needs of each object.

A `shape` is the pixels of one copy. An `origin` is where the table of shifts starts for its position and
layout. Its `cells` say where it may be, so that the beam can pass over the rest of the line.
"""

from .portable import inlined, int64
from .records import BALL, MISSILE_0, PLAYFIELD, WIDTH, Console, Game
from .registers import CTRLPF, ENABL, ENAM0, PF0, PF1, PF2, REFP0, RESMP0, VDELBL, VDELP0

NORMAL, WIDENED, ABSENT = range(3)


@inlined
def pixels_of(console: Console, game: Game, thing: int, x: int) -> int:
    """A bit for each of the 8 pixels from `x` that a movable object covers."""
    shift = int64(game.shifts[(console.origins[thing] + x) & 0x1FFF])
    return (console.shapes[thing] >> shift) & 0xFF


@inlined
def playfield_pixels(console: Console, group: int) -> int:
    cells = console.cells[PLAYFIELD] >> (2 * group)
    return (cells & 1) * 0x0F + (cells & 2) * 0x78


@inlined
def set_shape(console: Console, thing: int, shape: int) -> None:
    console.shapes[thing] = shape
    console.cells[thing] = console.footprints[thing] if shape else 0


@inlined
def place(console: Console, game: Game, thing: int, position: int) -> None:
    """Call it also when the object's layout has changed."""
    layout = 0
    if thing < MISSILE_0:
        layout = (console.sizes[thing] & 7) + 8 * console.hidden[thing]
    elif thing < BALL and console.sizes[thing - MISSILE_0] & 5 != 5:
        layout = console.sizes[thing - MISSILE_0] & 7
    console.positions[thing] = position
    console.origins[thing] = (2 * layout + 1) * WIDTH - position
    console.footprints[thing] = game.footprints[(layout * WIDTH + position) & 0xFFF]
    set_shape(console, thing, console.shapes[thing])


@inlined
def scale_of(console: Console, player: int) -> int:
    """A player's pixels are 1 << this wide."""
    size = console.sizes[player] & 7
    return (size - 3) >> 1 if size & 5 == 5 else 0


@inlined
def restyle_player(console: Console, game: Game, player: int) -> None:
    mirrored = int64(console.registers[REFP0 + player]) >> 3
    console.styles[player] = 256 * (2 * scale_of(console, player) + mirrored)
    set_shape(console, player, player_shape(console, game, player))


@inlined
def player_shape(console: Console, game: Game, player: int) -> int:
    delayed = console.registers[VDELP0 + player]
    graphics = console.old_graphics[player] if delayed else console.graphics[player]
    return game.stretched[(console.styles[player] + graphics) & 0x7FF]


@inlined
def missile_shape(console: Console, number: int) -> int:
    look = console.star_look if number == 0 else NORMAL
    if not console.registers[ENAM0 + number] or console.registers[RESMP0 + number] or look == ABSENT:
        return 0
    return _bar(((console.sizes[number] >> 4) & 3) | look)


@inlined
def ball_shape(console: Console) -> int:
    enabled = console.old_ball if console.registers[VDELBL] else int64(console.registers[ENABL])
    return _bar(int64(console.registers[CTRLPF]) >> 4) if enabled else 0


@inlined
def _bar(width_code: int) -> int:
    return ((1 << (1 << width_code)) - 1) << 8


@inlined
def lay_playfield(console: Console, game: Game) -> None:
    first = int64(console.registers[PF0]) & 0xFF
    second = int64(console.registers[PF1]) & 0xFF
    third = int64(console.registers[PF2]) & 0xFF
    left = (first >> 4) | (int64(game.reversed[second]) << 4) | (third << 12)
    right = left
    if console.reflected:
        right = int64(game.reversed[third]) | (second << 8) | (int64(game.reversed[first]) << 16)
    console.cells[PLAYFIELD] = left | (right << 20)

"""Reading and writing the TIA. A write first lets the beam draw up to the moment that it takes effect."""

from . import registers as reg
from .beam import draw_to
from .collisions import clear_latches, read_latches
from .controls import read_input
from .motion import hmove, lock_missile, reset_missile_or_ball, reset_player, restore_star
from .objects import ball_shape, lay_playfield, missile_shape, place, player_shape, restyle_player, set_shape
from .portable import compiled, inlined, int64
from .records import BALL, LINE_CYCLES, MISSILE_0, MOVABLE, PLAYER_0, PLAYER_1, Canvas, Console, Game

OVERRUN = 291 * LINE_CYCLES
NEVER = 1 << 60


@compiled
def read_tia(console: Console, game: Game, canvas: Canvas, time: int, register: int) -> int:
    """It drives bits 7 and 6. The others keep what was last on the bus."""
    console.last_access = time
    if register < 8:
        draw_to(console, game, canvas, 3 * time)
        driven = read_latches(console, register)
    else:
        driven = read_input(console, time, register - 8)
    return driven | (console.last_byte & 0x3F)


@inlined
def write_tia(console: Console, game: Game, canvas: Canvas, time: int, register: int, byte: int) -> int:
    """Returns the time at which the processor goes on."""
    console.last_access = time
    if time >= OVERRUN:
        console.instruction_limit = 0
    if register == reg.WSYNC:
        return ((time + LINE_CYCLES - 1) & 0xFFFFFFF) // LINE_CYCLES * LINE_CYCLES
    value = byte & int64(game.used_bits[register])
    if value != console.registers[register]:
        _change(console, game, canvas, time, register, value)
    return time


@compiled
def _change(console: Console, game: Game, canvas: Canvas, time: int, register: int, value: int) -> None:
    clock = 3 * time
    if register == reg.GRP0:
        _write_graphics(console, game, canvas, clock + 1, PLAYER_0, value)
    elif register == reg.GRP1:
        _write_graphics(console, game, canvas, clock + 1, PLAYER_1, value)
    elif reg.COLUP0 <= register <= reg.COLUBK:
        if console.drawing:
            draw_to(console, game, canvas, clock)
        console.registers[register] = value
    elif reg.PF0 <= register <= reg.PF2:
        # It takes effect at the start of the first cell that is 2 clocks away or more.
        draw_to(console, game, canvas, clock + 2 + ((time + 2) & 3))
        console.registers[register] = value
        lay_playfield(console, game)
    elif register == reg.HMOVE:
        draw_to(console, game, canvas, clock)
        hmove(console, game, time)
    elif reg.ENAM0 <= register <= reg.ENABL:
        draw_to(console, game, canvas, clock)
        console.registers[register] = value
        _reshape_missiles_and_ball(console)
    elif reg.HMP0 <= register <= reg.HMBL:
        _write_motion(console, game, canvas, time, register, value)
    elif register == reg.HMCLR:
        for thing in range(MOVABLE):
            console.registers[reg.HMP0 + thing] = 0
    else:
        _change_seldom(console, game, canvas, time, register, value)


@compiled
def _change_seldom(
    console: Console, game: Game, canvas: Canvas, time: int, register: int, value: int
) -> None:
    clock = 3 * time
    if reg.NUSIZ0 <= register <= reg.NUSIZ1:
        _write_size(console, game, canvas, clock + 8, register - reg.NUSIZ0, value & 0x37)
    elif reg.RESP0 <= register <= reg.RESP1:
        reset_player(console, game, canvas, time, register - reg.RESP0)
    elif reg.RESM0 <= register <= reg.RESBL:
        reset_missile_or_ball(console, game, canvas, time, register - reg.RESP0)
    elif register == reg.VSYNC:
        _write_vsync(console, time, value)
    elif register == reg.VBLANK:
        draw_to(console, game, canvas, clock + 1)
        if int64(console.registers[reg.VBLANK]) & ~value & 0x80:
            console.paddles_released = time
        console.registers[reg.VBLANK] = value
    elif reg.REFP0 <= register <= reg.REFP1:
        draw_to(console, game, canvas, clock + 1)
        console.registers[register] = value
        restyle_player(console, game, register - reg.REFP0)
    else:
        draw_to(console, game, canvas, clock)
        _change_at_once(console, game, time, register, value)


@inlined
def _change_at_once(console: Console, game: Game, time: int, register: int, value: int) -> None:
    if register == reg.CXCLR:
        clear_latches(console)
    elif reg.RESMP0 <= register <= reg.RESMP1:
        lock_missile(console, game, register - reg.RESMP0, value)
    elif register == reg.CTRLPF:
        console.registers[register] = value
        if time % LINE_CYCLES < 49:
            console.reflected = value & 1
            lay_playfield(console, game)
        set_shape(console, BALL, ball_shape(console))
    else:
        console.registers[register] = value
        for player in range(2):
            set_shape(console, player, player_shape(console, game, player))
        set_shape(console, BALL, ball_shape(console))


@inlined
def _write_graphics(console: Console, game: Game, canvas: Canvas, clock: int, player: int, byte: int) -> None:
    console.graphics[player] = byte
    console.old_graphics[1 - player] = console.graphics[1 - player]
    ball = console.shapes[BALL]
    if player == PLAYER_1:
        console.old_ball = int64(console.registers[reg.ENABL])
        ball = ball_shape(console)
    zeroth = player_shape(console, game, PLAYER_0)
    first = player_shape(console, game, PLAYER_1)
    shapes = console.shapes
    if (zeroth ^ shapes[PLAYER_0]) | (first ^ shapes[PLAYER_1]) | (ball ^ shapes[BALL]):
        draw_to(console, game, canvas, clock)
        set_shape(console, PLAYER_0, zeroth)
        set_shape(console, PLAYER_1, first)
        set_shape(console, BALL, ball)


@inlined
def _write_size(console: Console, game: Game, canvas: Canvas, clock: int, number: int, value: int) -> None:
    if value == console.sizes[number] and not console.hidden[number] and not console.starfield:
        return
    draw_to(console, game, canvas, clock)
    console.sizes[number] = value
    console.hidden[number] = 0
    if number == 0:
        restore_star(console)
    restyle_player(console, game, number)
    _reshape_missiles_and_ball(console)
    place(console, game, number, console.positions[number])
    place(console, game, MISSILE_0 + number, console.positions[MISSILE_0 + number])


@inlined
def _reshape_missiles_and_ball(console: Console) -> None:
    for number in range(2):
        set_shape(console, MISSILE_0 + number, missile_shape(console, number))
    set_shape(console, BALL, ball_shape(console))


@inlined
def _write_motion(console: Console, game: Game, canvas: Canvas, time: int, register: int, value: int) -> None:
    mistimed = register == reg.HMM0 and time - console.last_hmove == 21
    if mistimed and value == 0x60 and console.registers[register] == 0x70:
        draw_to(console, game, canvas, 3 * time)
        console.starfield = 1
        console.star_phase = 0
    console.registers[register] = value


@inlined
def _write_vsync(console: Console, time: int, value: int) -> None:
    if value & 2:
        console.vsync_deadline = time + LINE_CYCLES
    elif time >= console.vsync_deadline:
        console.vsync_deadline = NEVER
        console.instruction_limit = 0

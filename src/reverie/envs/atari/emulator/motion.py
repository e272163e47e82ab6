"""The TIA writes that move objects."""

from .beam import draw_to
from .objects import NORMAL, missile_shape, place, scale_of, set_shape
from .portable import compiled, inlined, int64
from .records import BALL, HBLANK, LINE_CYCLES, MISSILE_0, MISSILE_1, MOVABLE, WIDTH, Canvas, Console, Game
from .registers import HMP0, RESMP0
from .tables import ABOUT_TO_START, BEING_DRAWN


@compiled
def reset_player(console: Console, game: Game, canvas: Canvas, time: int, player: int) -> None:
    clock_in_line = 3 * (time % LINE_CYCLES)
    position = 3 if clock_in_line < HBLANK else (clock_in_line - 63) % WIDTH
    distance = (position - console.positions[player]) % WIDTH
    case = game.overtaking[(console.sizes[player] & 7) * WIDTH + distance]
    draw_to(console, game, canvas, 3 * time + (11 if case == BEING_DRAWN else 0))
    console.hidden[player] = 0 if case == ABOUT_TO_START else 1
    place(console, game, player, position)


@compiled
def reset_missile_or_ball(console: Console, game: Game, canvas: Canvas, time: int, thing: int) -> None:
    draw_to(console, game, canvas, 3 * time + (0 if thing == BALL else 8))
    place(console, game, thing, _landing(thing, 3 * (time % LINE_CYCLES), time - console.last_hmove))
    if thing == MISSILE_0:
        restore_star(console)


@inlined
def _landing(thing: int, clock_in_line: int, since_hmove: int) -> int:
    """A few resets that follow an HMOVE closely land elsewhere than the rule says."""
    if thing == MISSILE_0 and since_hmove == 20 and clock_in_line == 69:
        return 8
    if thing >= MISSILE_1 and since_hmove == 3 and clock_in_line == 18:
        return 3
    if thing == BALL:
        if since_hmove == 6 and clock_in_line == 27:
            return 5
        if since_hmove == 7 and clock_in_line == 30:
            return 6
        if since_hmove == 18 and (clock_in_line == 60 or clock_in_line == 69):
            return 10
    return 2 if clock_in_line < HBLANK else (clock_in_line - 64) % WIDTH


@compiled
def lock_missile(console: Console, game: Game, number: int, locked: int) -> None:
    """A missile that is let go starts from its player's centre."""
    console.registers[RESMP0 + number] = locked
    if not locked:
        centre = console.positions[number] + (4 << scale_of(console, number))
        place(console, game, MISSILE_0 + number, centre % WIDTH)
        if number == 0:
            console.star_look = NORMAL
    set_shape(console, MISSILE_0 + number, missile_shape(console, number))


@compiled
def hmove(console: Console, game: Game, time: int) -> None:
    cycle = time % LINE_CYCLES
    console.last_hmove = time
    if cycle <= 20 or cycle == 75:
        console.hmove_blank |= game.hmove_blanks
    if console.starfield:
        console.starfield = 0
        restore_star(console)
    for player in range(2):
        if console.hidden[player]:
            console.hidden[player] = 0
            place(console, game, player, console.positions[player])
    for thing in range(MOVABLE):
        distance = int64(game.motions[16 * cycle + ((int64(console.registers[HMP0 + thing]) >> 4) & 15)])
        if distance:
            position = console.positions[thing] + distance
            place(console, game, thing, position - WIDTH if position >= WIDTH else position)


@inlined
def restore_star(console: Console) -> None:
    console.star_look = NORMAL
    set_shape(console, MISSILE_0, missile_shape(console, 0))

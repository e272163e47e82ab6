"""Joysticks, paddles and the console's switches."""

from .portable import inlined
from .records import Console, Game
from .registers import VBLANK

NOOP, FIRE, UP, RIGHT, LEFT, DOWN = range(6)
ACTIONS = 18
DIRECTIONS = ((), (), (UP,), (RIGHT,), (LEFT,), (DOWN,), (UP, RIGHT), (UP, LEFT), (DOWN, RIGHT), (DOWN, LEFT))
JOYSTICK_BITS = {UP: 0x10, DOWN: 0x20, LEFT: 0x40, RIGHT: 0x80}
RELEASED = 0x80

NO_SWITCH = 0x3F
RESET_SWITCH = 0x3E
SELECT_SWITCH = 0x3D

UNPLUGGED = -1
CENTRED = 408_823
LEAST_RESISTANCE = 27_450
MOST_RESISTANCE = 790_196
TURN = 23_000
RESISTANCES = {
    "left-joystick": [UNPLUGGED] * 4,
    "right-joystick": [UNPLUGGED] * 4,
    "left-paddle": [CENTRED, CENTRED, UNPLUGGED, UNPLUGGED],
    "right-paddle": [CENTRED, CENTRED, 0, 0],
}


def fires(action: int) -> bool:
    return action == FIRE or action >= len(DIRECTIONS)


def wire(game: Game, controller: str, ignores_fire: bool) -> None:
    """Fill in what the ports read under each action."""
    side, kind = controller.split("-")
    on_right = side == "right"
    game["agents_paddle"] = on_right
    game["joysticks"] = 0xFF
    game["left_button"] = game["right_button"] = RELEASED
    for action in range(ACTIONS):
        if ignores_fire and fires(action):
            continue
        directions = DIRECTIONS[action if action < len(DIRECTIONS) else action - 8]
        if kind == "paddle":
            game["turns"][action] = TURN * ((LEFT in directions) - (RIGHT in directions))
            game["joysticks"][action] -= fires(action) * (0x80 >> on_right)
        else:
            game["joysticks"][action] -= sum(JOYSTICK_BITS[each] for each in directions) >> (4 * on_right)
            game[f"{side}_button"][action] = 0 if fires(action) else RELEASED


@inlined
def press(console: Console, game: Game, action: int, switches: int) -> None:
    console.switches = switches
    console.joysticks = game.joysticks[action]
    console.buttons[0] = game.left_button[action]
    console.buttons[1] = game.right_button[action]
    if game.turns[action]:
        turned = console.resistances[game.agents_paddle] + game.turns[action]
        console.resistances[game.agents_paddle] = min(max(turned, LEAST_RESISTANCE), MOST_RESISTANCE)


@inlined
def read_input(console: Console, time: int, number: int) -> int:
    """Bit 7 of INPT0 to INPT5."""
    if number >= 6:
        return 0
    if number >= 4:
        return console.buttons[number - 4]
    resistance = console.resistances[number]
    if resistance == 0:
        return 0x80
    if resistance == UNPLUGGED or console.registers[VBLANK] & 0x80:
        return 0
    charged = console.paddles_released + resistance * 1904 // 100_000
    return 0x80 if console.frame_began <= charged < time else 0

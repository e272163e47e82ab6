"""One frame: latch the inputs, run until VSYNC ends, and apply the game's rules."""

from .beam import draw_to, return_to_top
from .controls import SELECT_SWITCH, press
from .cpu import run
from .formulas import apply_rules
from .portable import inlined
from .records import LINE_CYCLES, Canvas, Console, Game
from .tia import NEVER

MAX_INSTRUCTIONS = 25_000
"""A frame that needs more is left unfinished, and the next call goes on with it."""


@inlined
def run_frame(console: Console, game: Game, canvas: Canvas, action: int, switches: int) -> None:
    press(console, game, action, switches)
    if not console.unfinished:
        _begin(console, game)
    console.instruction_limit = MAX_INSTRUCTIONS
    run(console, game, canvas)
    console.unfinished = 1 if console.instruction_limit else 0
    draw_to(console, game, canvas, 3 * console.last_access)
    if switches != SELECT_SWITCH:
        apply_rules(console, game)


@inlined
def _begin(console: Console, game: Game) -> None:
    """Count from line 0 again, and keep the place within the line."""
    past = console.time // LINE_CYCLES * LINE_CYCLES
    console.time -= past
    console.timer_set -= past
    console.last_hmove -= past
    console.paddles_released -= past
    if console.vsync_deadline != NEVER:
        console.vsync_deadline -= past
    console.frame_began = console.time
    console.last_access = 0
    return_to_top(console, game)

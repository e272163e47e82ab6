"""What a kernel does for one console. `worker` picks the scratch memory that no other thread is using."""

from typing import Any

from .controls import NO_SWITCH, NOOP
from .formulas import LIVES, OVER, REWARD
from .frame import run_frame
from .observation import NO_START, show
from .portable import inlined
from .records import PIXELS, Canvas, Console, Game

FRAME_SKIP = 4
SITS_OUT = -1
PAID, CONTINUES = range(2)
FIRST, LAST, READY = range(3)
STACKS = 6
"""Where the frame stacks are among a step's arguments."""


@inlined
def play(index: int, worker: int, arguments: tuple[Any, ...]) -> None:
    """Run frames with one action, and draw them all, by turns on the console's two screens."""
    games, consoles, screens, actions, switches, frames = arguments
    console = consoles[index]
    if actions[index] == SITS_OUT:
        return
    console.drawing = 1
    for _ in range(frames):
        if not console.unfinished:
            console.front ^= 1
        run_frame(console, games[0], screens[2 * index + console.front], actions[index], switches)


@inlined
def step(index: int, worker: int, arguments: tuple[Any, ...]) -> None:
    """One step of the env or, after an episode's end, the start of the next."""
    emulate(index, worker, arguments)
    show(index, worker, arguments)


@inlined
def emulate(index: int, worker: int, arguments: tuple[Any, ...]) -> None:
    """All of a step but its observation."""
    games, all_settings, starts, _, consoles, slots, _, scratches, actions, _, numbers, flags = arguments
    settings, slot, scratch = all_settings[0], slots[index], scratches[worker]
    flags[FIRST, index] = slot.ended
    reward = 0
    terminal = False
    if slot.ended:
        # The first episode after a seed has the first boot, as in ale-py.
        scratch.start = _draw(slot) % (len(starts) if slot.episodes else settings.delays)
        consoles[index] = starts[scratch.start]
        _begin_episode(slot)
    else:
        scratch.start = NO_START
        action = settings.actions[min(max(actions[index], 0), settings.action_count - 1)]
        reward, terminal = _advance(consoles[index], games[0], settings, slot, action, scratch)
    numbers[PAID, index] = reward
    numbers[CONTINUES, index] = 0 if terminal else 1
    flags[LAST, index] = slot.ended
    flags[READY, index] = 1


@inlined
def _advance(
    console: Console, game: Game, settings: Any, slot: Any, action: int, scratch: Any
) -> tuple[int, bool]:
    """Returns the reward, and whether the step is terminal for learning."""
    lives = console.variables[LIVES]
    reward, drawn = _repeat(console, game, settings, slot, action, scratch.screens[0], scratch.screens[1])
    scratch.drawn = drawn
    over = console.variables[OVER] != 0
    # The last life ends with the game, which can be some frames after the count reaches 0.
    lost_life = settings.life_loss != 0 and 0 < console.variables[LIVES] < lives
    slot.ended = 1 if over or slot.frames >= settings.max_frames else 0
    return reward, over or lost_life


@inlined
def _repeat(
    console: Console, game: Game, settings: Any, slot: Any, action: int, older: Canvas, newer: Canvas
) -> tuple[int, int]:
    """Play a step's frames, and draw the last two. Returns the reward and how many were drawn."""
    frames = min(FRAME_SKIP, settings.max_frames - slot.frames)
    reward = 0
    drawn = 0
    for frame in range(frames):
        if settings.stickiness == 0 or _draw(slot) >= settings.stickiness:
            slot.held_action = action
        canvas = newer if drawn else older
        console.drawing = 1 if frame >= frames - 2 and not settings.shows_ram else 0
        if console.drawing:
            # A frame that ends early must not show what another console left here.
            _clear(canvas)
            drawn += 1
        run_frame(console, game, canvas, slot.held_action, NO_SWITCH)
        reward += console.variables[REWARD]
        slot.frames += 1
        if console.variables[OVER]:
            break
    return reward, drawn


@inlined
def _begin_episode(slot: Any) -> None:
    slot.held_action = NOOP
    slot.frames = 0
    slot.ended = 0
    slot.episodes += 1


@inlined
def _draw(slot: Any) -> int:
    """24 random bits, as from POSIX's drand48. It multiplies in halves, which cannot overflow."""
    low = (slot.random & 0xFFFFFF) * 0x5DEECE66D
    high = ((slot.random >> 24) * 0x5DEECE66D) & 0xFFFFFF
    slot.random = (low + (high << 24) + 11) & 0xFFFFFFFFFFFF
    return slot.random >> 24


@inlined
def _clear(canvas: Canvas) -> None:
    for place in range(PIXELS // 8):
        canvas.words[place] = 0

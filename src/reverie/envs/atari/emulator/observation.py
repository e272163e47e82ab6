"""A step's observation, from what `jobs.emulate` left in the scratch memory.

A CPU thread makes a console's whole stack. A GPU has threads to spare, and gives each pixel its own.
"""

from typing import Any

from .picture import shrink, shrunk_pixel
from .portable import compiled, inlined

NO_START = -1


@inlined
def show(index: int, worker: int, arguments: tuple[Any, ...]) -> None:
    games, settings, _, start_views, consoles, _, stacks, scratches, _, observations = arguments[:10]
    stack, scratch = stacks[index], scratches[worker]
    newest = stack[len(stack) - 1]
    if scratch.start != NO_START:
        for depth in range(len(stack) - 1):
            for place in range(len(newest)):
                stack[depth, place] = 0
        _copy(start_views[scratch.start], newest)
    else:
        for depth in range(1, len(stack)):
            _copy(stack[depth], stack[depth - 1])
        if settings[0].shows_ram:
            _copy(consoles[index].ram, newest)
        elif scratch.drawn:
            shrink(games[0], scratch.screens[0], scratch.screens[scratch.drawn - 1], scratch.sums, newest)
    for depth in range(len(stack)):
        _copy(stack[depth], observations[index, depth])


@inlined
def show_pixel(index: int, place: int, arguments: tuple[Any, ...]) -> None:
    """What `show` does at one place of a console's frames. Each console has a scratch of its own."""
    games, settings, _, start_views, consoles, _, stacks, scratches, _, observations = arguments[:10]
    scratch = scratches[index]
    newest = stacks.shape[1] - 1
    for depth in range(newest):
        stacks[index, depth, place] = stacks[index, depth + 1, place] if scratch.start == NO_START else 0
    if scratch.start != NO_START:
        stacks[index, newest, place] = start_views[scratch.start, place]
    elif settings[0].shows_ram:
        stacks[index, newest, place] = consoles[index].ram[place]
    elif scratch.drawn:
        older, newer = scratch.screens[0], scratch.screens[scratch.drawn - 1]
        stacks[index, newest, place] = shrunk_pixel(games[0], older, newer, place)
    for depth in range(newest + 1):
        observations[index, depth, place] = stacks[index, depth, place]


@compiled
def _copy(source: Any, target: Any) -> None:
    for place in range(len(source)):
        target[place] = source[place]

"""Gives temporary buffers their places in one arena. A dead buffer's place is reused, while still cached."""

from collections.abc import Iterable

import torch
from torch import Tensor

from reverie.compile.kernels import Buffer, Instruction, Jump, Label, buffers_of

ALIGNMENT = 64


def allocate(instructions: list[Instruction], results: Iterable[Buffer]) -> Tensor:
    """Set the address of every temporary buffer, and return the memory."""
    lives = _lives(instructions, results)
    offsets: dict[Buffer, int] = {}
    events = [(first, False, buffer) for buffer, (first, _) in lives.items()]
    events += [(last, True, buffer) for buffer, (_, last) in lives.items()]
    free: dict[int, list[int]] = {}
    top = 0
    for _, dies, buffer in sorted(events, key=lambda event: event[:2]):
        size = -(-buffer.size // ALIGNMENT) * ALIGNMENT
        places = free.setdefault(size, [])
        if dies:
            places.append(offsets[buffer])
        elif places:
            offsets[buffer] = places.pop()
        else:
            offsets[buffer] = top
            top += size
    arena = torch.zeros(top, dtype=torch.uint8)
    start = arena.data_ptr()
    for buffer, offset in offsets.items():
        buffer.address = start + offset
    return arena


def _lives(instructions: list[Instruction], results: Iterable[Buffer]) -> dict[Buffer, list[int]]:
    """The first and the last instruction during which each temporary buffer must keep its place."""
    lives: dict[Buffer, list[int]] = {}
    labels: dict[object, int] = {}
    loops = []
    for number, instruction in enumerate(instructions):
        for buffer in buffers_of(instruction):
            lives.setdefault(buffer, [number, number])[1] = number
        if isinstance(instruction, Label):
            labels[instruction.name] = number
        elif isinstance(instruction, Jump) and instruction.name in labels:
            loops.append((labels[instruction.name], number))
    for buffer in results:
        lives.setdefault(buffer, [0, 0])[1] = len(instructions)
    # Inner loops come first. What enters or leaves a loop must survive all of its rounds.
    for start, end in loops:
        for life in lives.values():
            first, last = life
            if first < start <= last or first <= end < last:
                life[:] = min(first, start), max(last, end)
    return {buffer: life for buffer, life in lives.items() if buffer.owner is None}

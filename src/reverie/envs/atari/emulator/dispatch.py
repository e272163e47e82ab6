"""`cpu.run_decoded` for the CPU: a tree of comparisons, with a copy of the code for each common opcode.

The compiler cuts each copy down to its operation and mode. A jump table would be shorter, but a processor
predicts plain branches far better than one jump with many targets.
"""

from collections.abc import Callable
from textwrap import indent
from typing import Any

import numpy as np

from . import cpu, instructions
from .opcodes import COMMON, INSTRUCTIONS, RANK_SHIFT
from .portable import inlined
from .records import Canvas, Console, Game


def _tree(first_rank: int, counts: list[int]) -> str:
    """Each comparison halves the instructions that games run."""
    if len(counts) == 1:
        return _leaf(first_rank)
    split = 1 + int(np.abs(np.cumsum(counts[:-1]) - sum(counts) / 2).argmin())
    lower = indent(_tree(first_rank, counts[:split]), "    ")
    upper = _tree(first_rank + split, counts[split:])
    return f"if word < {(first_rank + split) << RANK_SHIFT}:\n{lower}\n{upper}"


def _leaf(rank: int) -> str:
    instruction = INSTRUCTIONS[list(COMMON)[rank]]
    # Numba would compile a callee again for each bare constant.
    operation, mode, cycles = (f"int64({each:d})" for each in instruction[1:])
    passed = f"passed_{rank}"
    return (
        f"{passed} = pass_over(machine, registers, word, {mode}, {cycles})\n"
        f"return {instruction.family.name.lower()}(machine, {passed}[0], {operation}, {mode}, {passed}[1])"
    )


def _spell_out() -> Callable[..., instructions.Registers]:
    body = indent(_tree(0, list(COMMON.values())), "    ")
    names: dict[str, Any] = vars(instructions) | vars(cpu) | {"__name__": __name__}
    exec(f"def execute_common(machine, registers, word):\n{body}", names)
    return inlined(names["execute_common"])


execute_common = _spell_out()


def run_decoded(console: Console, game: Game, canvas: Canvas, done: int) -> int:
    registers = cpu.registers_of(console)
    while done < console.instruction_limit:
        word = cpu.decoded_at(console, game, registers[5])
        if word < 0:
            break
        registers = execute_common((console, game, canvas), registers, word)
        done += 1
    cpu.keep(console, registers)
    return done

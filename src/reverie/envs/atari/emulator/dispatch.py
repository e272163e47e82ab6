"""`cpu.execute` with an `if` for each opcode.

The compiler makes those one jump, and cuts each family's code down to the operation and mode at hand.
"""

from collections.abc import Callable
from typing import Any

from . import instructions
from .cpu import pass_over
from .instructions import Machine, Registers
from .opcodes import INSTRUCTIONS, NOP
from .portable import int64


def spelled_out() -> Callable[[Machine, Registers, int], Registers]:
    lines = ["def execute(machine, registers, word):", "    opcode = word & 0xFF"]
    for opcode in [*(each for each in INSTRUCTIONS if each != NOP), NOP]:
        family, operation, mode, cycles = INSTRUCTIONS[opcode]
        passed = f"passed_{opcode}"
        # Numba would compile a callee again for each bare constant.
        known_operation, known_mode, known_cycles = (f"int64({each:d})" for each in (operation, mode, cycles))
        lines += [
            "    if True:" if opcode == NOP else f"    if opcode == {opcode}:",
            f"        {passed} = pass_over(machine, registers, word, {known_mode}, {known_cycles})",
            f"        return {family.name.lower()}(",
            f"            machine, {passed}[0], {known_operation}, {known_mode}, {passed}[1]",
            "        )",
        ]
    names: dict[str, Any] = vars(instructions) | {
        "__name__": __name__,
        "pass_over": pass_over,
        "int64": int64,
    }
    exec("\n".join(lines), names)
    return names["execute"]

"""The 6507's loop: fetch an instruction, and carry it out."""

from .bus import read_seldom
from .cartridge import UNDECODED, place_in_rom
from .instructions import Machine, Registers, branch, internal, jump, load, modify, stack, store
from .opcodes import Family, size_of
from .portable import compiled, inlined, int64
from .records import Canvas, Console, Game
from .riot import waits_until


@inlined
def pass_over(
    machine: Machine, registers: Registers, word: int, mode: int, cycles: int
) -> tuple[Registers, int]:
    """The registers once an instruction's bytes and cycles have gone by, and its operand."""
    a, x, y, sign_zero, carry, pc, time = registers
    operand_bits = 8 * (size_of(mode) - 1)
    machine[0].last_byte = (word >> operand_bits) & 0xFF
    operand = (word >> 8) & ((1 << operand_bits) - 1)
    return (a, x, y, sign_zero, carry, (pc + size_of(mode)) & 0xFFFF, time + cycles), operand


@inlined
def execute(machine: Machine, registers: Registers, word: int) -> Registers:
    """One body for all opcodes, which keeps a GPU's code small. The CPU takes the one in dispatch.py."""
    game = machine[1]
    opcode = word & 0xFF
    family = int64(game.instruction_families[opcode])
    operation = int64(game.instruction_operations[opcode])
    mode = int64(game.instruction_modes[opcode])
    registers, operand = pass_over(machine, registers, word, mode, int64(game.instruction_cycles[opcode]))
    if family == Family.LOAD:
        return load(machine, registers, operation, mode, operand)
    if family == Family.STORE:
        return store(machine, registers, operation, mode, operand)
    if family == Family.BRANCH:
        return branch(machine, registers, operation, mode, operand)
    if family == Family.INTERNAL:
        return internal(machine, registers, operation, mode, operand)
    if family == Family.MODIFY:
        return modify(machine, registers, operation, mode, operand)
    if family == Family.JUMP:
        return jump(machine, registers, operation, mode, operand)
    return stack(machine, registers, operation, mode, operand)


@compiled
def run(console: Console, game: Game, canvas: Canvas) -> None:
    """Run `instruction_limit` instructions. The TIA sets that to 0 when a frame ends."""
    machine = (console, game, canvas)
    registers = (console.a, console.x, console.y, console.sign_zero, console.carry, console.pc, console.time)
    done = 0
    while done < console.instruction_limit:
        word = int64(game.decoded[place_in_rom(console, registers[5])])
        if word < 0:
            a, x, y, sign_zero, carry, pc, time = registers
            if word < UNDECODED:
                time, done = _skip_waiting(console, UNDECODED - word, pc, time, done)
            word = _fetch(console, game, canvas, pc, time)
            registers = (a, x, y, sign_zero, carry, pc, time)
        registers = execute(machine, registers, word)
        done += 1
    console.a, console.x, console.y, console.sign_zero, console.carry, console.pc, console.time = registers


@compiled
def _fetch(console: Console, game: Game, canvas: Canvas, pc: int, time: int) -> int:
    """Through the bus: some games run code in RAM, on hot spots, or even in the TIA."""
    opcode = read_seldom(console, game, canvas, time, pc)
    time += int64(game.instruction_cycles[opcode])
    word = opcode
    for index in range(1, size_of(int64(game.instruction_modes[opcode]))):
        word |= read_seldom(console, game, canvas, time, (pc + index) & 0xFFFF) << (8 * index)
    return word


@compiled
def _skip_waiting(console: Console, wait: int, pc: int, time: int, done: int) -> tuple[int, int]:
    """Pass over the rounds of a load and a branch back to it, which change nothing that the next will not."""
    period = 8 if (pc ^ (pc + 5)) & 0xFF00 else 7
    first_read = time + 4
    rounds = (waits_until(console, wait) - first_read) // period + 1
    rounds = max(min(rounds, (console.instruction_limit - done - 1) // 2), 0)
    return time + rounds * period, done + 2 * rounds

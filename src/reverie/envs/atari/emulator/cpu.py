"""The 6507's loop: fetch an instruction, and carry it out."""

from .bus import read_seldom
from .cartridge import UNDECODED, place_in_rom
from .instructions import Machine, Registers, branch, internal, jump, load, modify, stack, store
from .opcodes import Family, size_of
from .portable import compiled, inlined, int64
from .records import LINE_CYCLES, Canvas, Console, Game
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
    """One body for all opcodes, which keeps a GPU's code small."""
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


@inlined
def run(console: Console, game: Game, canvas: Canvas) -> None:
    """Run `instruction_limit` instructions. The TIA sets that to 0 when a frame ends."""
    done = 0
    while done < console.instruction_limit:
        done = run_decoded(console, game, canvas, done)
        if done < console.instruction_limit:
            done = _run_one(console, game, canvas, done)


def run_line_by_line(console: Console, game: Game, canvas: Canvas) -> None:
    """`run` for a GPU. A warp's consoles meet after each line, where most are at the same instruction."""
    registers = registers_of(console)
    done = 0
    while done < console.instruction_limit:
        line_end = (registers[6] // LINE_CYCLES + 1) * LINE_CYCLES
        while registers[6] < line_end and done < console.instruction_limit:
            word = decoded_at(console, game, registers[5])
            if word < 0:
                keep(console, registers)
                word, done = _fetch_undecoded(console, game, canvas, word, done)
                registers = registers_of(console)
            registers = execute((console, game, canvas), registers, word)
            done += 1
    keep(console, registers)


@compiled
def run_decoded(console: Console, game: Game, canvas: Canvas, done: int) -> int:
    """A back end may put a faster loop here, for a run of common instructions. See dispatch.py."""
    return done


@compiled
def _run_one(console: Console, game: Game, canvas: Canvas, done: int) -> int:
    word = decoded_at(console, game, console.pc)
    if word < 0:
        word, done = _fetch_undecoded(console, game, canvas, word, done)
    keep(console, execute((console, game, canvas), registers_of(console), word))
    return done + 1


@inlined
def _fetch_undecoded(console: Console, game: Game, canvas: Canvas, word: int, done: int) -> tuple[int, int]:
    """The instruction's word, and how many have been run, a skipped wait included."""
    if word < UNDECODED:
        done = _skip_waiting(console, UNDECODED - word, done)
    return _fetch(console, game, canvas, console.pc, console.time), done


@inlined
def decoded_at(console: Console, game: Game, pc: int) -> int:
    return int64(game.decoded[place_in_rom(console, pc)])


@inlined
def registers_of(console: Console) -> Registers:
    return console.a, console.x, console.y, console.sign_zero, console.carry, console.pc, console.time


@inlined
def keep(console: Console, registers: Registers) -> None:
    console.a, console.x, console.y, console.sign_zero, console.carry, console.pc, console.time = registers


@inlined
def _fetch(console: Console, game: Game, canvas: Canvas, pc: int, time: int) -> int:
    """Through the bus: some games run code in RAM, on hot spots, or even in the TIA."""
    opcode = read_seldom(console, game, canvas, time, pc)
    time += int64(game.instruction_cycles[opcode])
    word = opcode
    for index in range(1, size_of(int64(game.instruction_modes[opcode]))):
        word |= read_seldom(console, game, canvas, time, (pc + index) & 0xFFFF) << (8 * index)
    return word


@inlined
def _skip_waiting(console: Console, wait: int, done: int) -> int:
    """Pass over the rounds of a load and a branch back to it, which change nothing that the next will not."""
    period = 8 if (console.pc ^ (console.pc + 5)) & 0xFF00 else 7
    first_read = console.time + 4
    rounds = (waits_until(console, wait) - first_read) // period + 1
    rounds = max(min(rounds, (console.instruction_limit - done - 1) // 2), 0)
    console.time += rounds * period
    return done + 2 * rounds

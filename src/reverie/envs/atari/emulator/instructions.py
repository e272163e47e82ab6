"""What each family of instructions does. All of an instruction's bus accesses happen at its last cycle.

Each takes the registers, already past the instruction's bytes and cycles, and returns the new ones. They
travel as a tuple so that they stay in the host's registers.
"""

from . import opcodes as modes
from .arithmetic import add, altered, compare, restore_status, status_byte, subtract
from .bus import read, read_seldom, write, write_seldom
from .opcodes import Op
from .portable import inlined
from .records import Canvas, Console, Game

Registers = tuple[int, int, int, int, int, int, int]
"""a, x, y, sign_zero, carry, pc and time."""
Machine = tuple[Console, Game, Canvas]


@inlined
def load(machine: Machine, registers: Registers, operation: int, mode: int, operand: int) -> Registers:
    console, game, canvas = machine
    a, x, y, sign_zero, carry, pc, time = registers
    byte = operand
    if mode != modes.IMMEDIATE:
        address, crossed_page = _address(machine, registers, mode, operand)
        time += crossed_page
        byte = read(console, game, canvas, time, address)
    if operation == Op.LDA:
        a = sign_zero = byte
    elif operation == Op.LDX:
        x = sign_zero = byte
    elif operation == Op.LDY:
        y = sign_zero = byte
    elif operation == Op.LAX:
        a = x = sign_zero = byte
    elif operation == Op.ORA:
        a = sign_zero = a | byte
    elif operation == Op.AND:
        a = sign_zero = a & byte
    elif operation == Op.EOR:
        a = sign_zero = a ^ byte
    elif operation == Op.ADC or operation == Op.SBC:
        total = add(console, a, byte, carry) if operation == Op.ADC else subtract(console, a, byte, carry)
        a = sign_zero = total & 0xFF
        carry = total >> 8
    elif operation == Op.BIT:
        console.overflow = (byte << 1) & 0x80
        sign_zero = (a & byte) | ((byte & 0x80) << 1)
    elif operation != Op.NOP:
        sign_zero, carry = compare(x if operation == Op.CPX else y if operation == Op.CPY else a, byte)
    return a, x, y, sign_zero, carry, pc, time


@inlined
def store(machine: Machine, registers: Registers, operation: int, mode: int, operand: int) -> Registers:
    console, game, canvas = machine
    a, x, y, sign_zero, carry, pc, time = registers
    address, _ = _address(machine, registers, mode, operand)
    byte = a
    if operation == Op.STX:
        byte = x
    elif operation == Op.STY:
        byte = y
    elif operation == Op.SAX:
        byte = a & x
    return a, x, y, sign_zero, carry, pc, write(console, game, canvas, time, address, byte)


@inlined
def modify(machine: Machine, registers: Registers, operation: int, mode: int, operand: int) -> Registers:
    a, x, y, sign_zero, carry, pc, time = registers
    if mode == modes.IMPLIED:
        a, carry = altered(operation, a, carry)
        return a, x, y, a, carry, pc, time
    address, _ = _address(machine, registers, mode, operand)
    byte, carry = altered(operation, _read_usually_ram(machine, time, address), carry)
    time = _write_usually_ram(machine, time, address, byte)
    sign_zero = byte
    if operation == Op.DCP:
        sign_zero, carry = compare(a, byte)
    elif operation == Op.ISB:
        total = subtract(machine[0], a, byte, carry)
        a = sign_zero = total & 0xFF
        carry = total >> 8
    return a, x, y, sign_zero, carry, pc, time


@inlined
def branch(machine: Machine, registers: Registers, operation: int, mode: int, operand: int) -> Registers:
    a, x, y, sign_zero, carry, pc, time = registers
    if operation == Op.BMI or operation == Op.BPL:
        taken = (sign_zero & 0x180 != 0) == (operation == Op.BMI)
    elif operation == Op.BNE or operation == Op.BEQ:
        taken = (sign_zero & 0xFF != 0) == (operation == Op.BNE)
    elif operation == Op.BCS or operation == Op.BCC:
        taken = (carry != 0) == (operation == Op.BCS)
    else:
        taken = (machine[0].overflow != 0) == (operation == Op.BVS)
    if taken:
        target = (pc + (operand ^ 0x80) - 0x80) & 0xFFFF
        time += 2 if (target ^ pc) & 0xFF00 else 1
        pc = target
    return a, x, y, sign_zero, carry, pc, time


@inlined
def internal(machine: Machine, registers: Registers, operation: int, mode: int, operand: int) -> Registers:
    console = machine[0]
    a, x, y, sign_zero, carry, pc, time = registers
    if operation == Op.INX or operation == Op.DEX:
        x = sign_zero = (x + (1 if operation == Op.INX else -1)) & 0xFF
    elif operation == Op.INY or operation == Op.DEY:
        y = sign_zero = (y + (1 if operation == Op.INY else -1)) & 0xFF
    elif operation == Op.TAX:
        x = sign_zero = a
    elif operation == Op.TAY:
        y = sign_zero = a
    elif operation == Op.TXA:
        a = sign_zero = x
    elif operation == Op.TYA:
        a = sign_zero = y
    elif operation == Op.TSX:
        x = sign_zero = console.stack
    elif operation == Op.TXS:
        console.stack = x
    elif operation == Op.CLC or operation == Op.SEC:
        carry = 1 if operation == Op.SEC else 0
    elif operation == Op.CLI or operation == Op.SEI:
        console.interrupts_off = 1 if operation == Op.SEI else 0
    elif operation == Op.CLD or operation == Op.SED:
        console.decimal = 1 if operation == Op.SED else 0
    elif operation == Op.CLV:
        console.overflow = 0
    return a, x, y, sign_zero, carry, pc, time


@inlined
def stack(machine: Machine, registers: Registers, operation: int, mode: int, operand: int) -> Registers:
    a, x, y, sign_zero, carry, pc, time = registers
    if operation == Op.PHA:
        time = _push(machine, time, a)
    elif operation == Op.PHP:
        time = _push(machine, time, status_byte(machine[0], sign_zero, carry))
    else:
        _peek(machine, time)
        byte = _pull(machine, time)
        if operation == Op.PLA:
            a = sign_zero = byte
        else:
            sign_zero, carry = restore_status(machine[0], byte)
    return a, x, y, sign_zero, carry, pc, time


@inlined
def jump(machine: Machine, registers: Registers, operation: int, mode: int, operand: int) -> Registers:
    console, game, canvas = machine
    a, x, y, sign_zero, carry, pc, time = registers
    if operation == Op.JMP:
        pc = operand if mode == modes.ABSOLUTE else _read_pointer(machine, time, operand)
    elif operation == Op.JSR:
        time = _push_address(machine, time, (pc - 1) & 0xFFFF)
        console.last_byte = operand >> 8
        pc = operand
    elif operation == Op.BRK:
        read_seldom(console, game, canvas, time, pc)
        time = _push_address(machine, time, (pc + 1) & 0xFFFF)
        _push(machine, time, status_byte(console, sign_zero, carry))
        console.interrupts_off = 1
        pc = _read_pointer(machine, time, 0xFFFE)
    else:
        _peek(machine, time)
        if operation == Op.RTI:
            sign_zero, carry = restore_status(console, _pull(machine, time))
        pc = _pull(machine, time)
        pc |= _pull(machine, time) << 8
        if operation == Op.RTS:
            read(console, game, canvas, time, pc)
            pc = (pc + 1) & 0xFFFF
    return a, x, y, sign_zero, carry, pc, time


@inlined
def _address(machine: Machine, registers: Registers, mode: int, operand: int) -> tuple[int, int]:
    """Also 1 if indexing crossed a page, which costs a load a cycle."""
    _, x, y, _, _, _, time = registers
    if mode == modes.ZERO_PAGE or mode == modes.ABSOLUTE:
        return operand, 0
    if mode == modes.ZERO_PAGE_X or mode == modes.ZERO_PAGE_Y:
        return (operand + (x if mode == modes.ZERO_PAGE_X else y)) & 0xFF, 0
    if mode == modes.INDIRECT_X:
        return _read_pointer(machine, time, (operand + x) & 0xFF), 0
    base = _read_pointer(machine, time, operand) if mode == modes.INDIRECT_Y else operand
    index = x if mode == modes.ABSOLUTE_X else y
    return (base + index) & 0xFFFF, ((base & 0xFF) + index) >> 8


@inlined
def _read_pointer(machine: Machine, time: int, address: int) -> int:
    """Its second byte comes from the same page as its first."""
    low = _read_usually_ram(machine, time, address)
    return low | (_read_usually_ram(machine, time, (address & 0xFF00) | ((address + 1) & 0xFF)) << 8)


@inlined
def _read_usually_ram(machine: Machine, time: int, address: int) -> int:
    console, game, canvas = machine
    if address & 0x1280 == 0x80:
        return read(console, game, canvas, time, 0x80 | (address & 0x7F))
    return read_seldom(console, game, canvas, time, address) & 0xFF


@inlined
def _write_usually_ram(machine: Machine, time: int, address: int, byte: int) -> int:
    console, game, canvas = machine
    if address & 0x1280 == 0x80:
        console.last_byte = byte
        console.ram[address & 0x7F] = byte
        return time
    return write_seldom(console, game, canvas, time, address, byte)


@inlined
def _push(machine: Machine, time: int, byte: int) -> int:
    top = machine[0].stack & 0xFF
    machine[0].stack = (top - 1) & 0xFF
    return _write_usually_ram(machine, time, 0x100 | top, byte)


@inlined
def _push_address(machine: Machine, time: int, address: int) -> int:
    time = _push(machine, time, address >> 8)
    # WSYNC does not wait after another write.
    _push(machine, time, address & 0xFF)
    return time


@inlined
def _peek(machine: Machine, time: int) -> int:
    return _read_usually_ram(machine, time, 0x100 | (machine[0].stack & 0xFF))


@inlined
def _pull(machine: Machine, time: int) -> int:
    machine[0].stack = (machine[0].stack + 1) & 0xFF
    return _peek(machine, time)

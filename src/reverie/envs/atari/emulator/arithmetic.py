"""The 6507's sums, shifts and status byte."""

from .opcodes import Op
from .portable import compiled, inlined
from .records import Console


@inlined
def add(console: Console, a: int, byte: int, carry: int) -> int:
    """The result, with the carry in bit 8."""
    if console.decimal:
        return _add_decimal(console, a, byte, carry)
    return _add_binary(console, a, byte, carry)


@inlined
def subtract(console: Console, a: int, byte: int, carry: int) -> int:
    if console.decimal:
        return _subtract_decimal(console, a, byte, carry)
    return _add_binary(console, a, byte ^ 0xFF, carry)


@inlined
def _add_binary(console: Console, a: int, byte: int, carry: int) -> int:
    total = a + byte + carry
    _set_overflow(console, a, byte, total)
    return total


@compiled
def _add_decimal(console: Console, a: int, byte: int, carry: int) -> int:
    total = _from_bcd(a) + _from_bcd(byte) + carry
    result = _to_bcd(total & 0xFF)
    _set_overflow(console, a, byte, result)
    return result | (0x100 if total > 99 else 0)


@compiled
def _subtract_decimal(console: Console, a: int, byte: int, carry: int) -> int:
    difference = _from_bcd(a) - _from_bcd(byte) - (1 - carry)
    if difference < 0:
        difference += 100
    result = _to_bcd(difference) if difference >= 0 else _from_bcd(difference + 256)
    _set_overflow(console, a, byte, result)
    return result | (0x100 if a >= byte + (1 - carry) else 0)


@inlined
def _set_overflow(console: Console, a: int, byte: int, result: int) -> None:
    console.overflow = (a ^ result) & (byte ^ result) & 0x80


@inlined
def _from_bcd(byte: int) -> int:
    return 10 * (byte >> 4) + (byte & 15)


@inlined
def _to_bcd(number: int) -> int:
    return 16 * (number % 100 // 10) + number % 10


@inlined
def compare(register: int, byte: int) -> tuple[int, int]:
    """The new `sign_zero` and carry."""
    difference = register + (byte ^ 0xFF) + 1
    return difference & 0xFF, difference >> 8


@inlined
def altered(operation: int, byte: int, carry: int) -> tuple[int, int]:
    """A byte after a shift or a count, and the new carry."""
    if operation == Op.ASL:
        return (byte << 1) & 0xFF, byte >> 7
    if operation == Op.ROL:
        return ((byte << 1) & 0xFF) | carry, byte >> 7
    if operation == Op.LSR:
        return byte >> 1, byte & 1
    if operation == Op.ROR:
        return (byte >> 1) | (carry << 7), byte & 1
    if operation == Op.DEC or operation == Op.DCP:
        return (byte - 1) & 0xFF, carry
    return (byte + 1) & 0xFF, carry


@inlined
def status_byte(console: Console, sign_zero: int, carry: int) -> int:
    sign = 0x80 if sign_zero & 0x180 else 0
    zero = 0 if sign_zero & 0xFF else 2
    modes = (console.decimal << 3) | (console.interrupts_off << 2)
    return sign | (console.overflow >> 1) | 0x30 | modes | zero | carry


@inlined
def restore_status(console: Console, byte: int) -> tuple[int, int]:
    """The new `sign_zero` and carry."""
    console.overflow = (byte << 1) & 0x80
    console.decimal = (byte >> 3) & 1
    console.interrupts_off = (byte >> 2) & 1
    return ((byte & 0x80) << 1) | (~byte & 2), byte & 1

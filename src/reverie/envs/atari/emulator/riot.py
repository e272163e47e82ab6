"""The RIOT's timer and ports."""

from .portable import compiled, inlined
from .records import Console

NO_WAIT, UNTIL_ZERO, UNTIL_NEGATIVE, UNTIL_POSITIVE, UNTIL_FLAG = range(5)


@compiled
def write_riot(console: Console, time: int, address: int, byte: int) -> None:
    if address & 0x14 == 0x14:
        console.timer_shift = (0, 3, 6, 10)[address & 3]
        console.timer_value = byte
        console.timer_set = time
        console.timer_seen = 0
    elif address & 7 == 1:
        console.port_direction = byte


@compiled
def read_riot(console: Console, time: int, address: int) -> int:
    if address & 4:
        return _read_timer(console, time, address & 1)
    register = address & 3
    if register == 0:
        return console.joysticks
    if register == 1:
        return console.port_direction
    return console.switches if register == 2 else 0


@inlined
def _read_timer(console: Console, time: int, wants_flag: int) -> int:
    elapsed = time - 1 - console.timer_set
    duration = console.timer_value << console.timer_shift
    ticks = elapsed >> console.timer_shift
    if wants_flag:
        return 0x80 if elapsed >= duration and not console.timer_seen else 0
    if elapsed < duration:
        return (console.timer_value - 1 - ticks) & 0xFF
    if elapsed > duration and not console.timer_seen:
        console.timer_seen = 1
        console.timer_lag = elapsed + 1 - duration
    if console.timer_seen:
        return (console.timer_value - ticks - console.timer_lag) & 0xFF
    return 0xFF


@inlined
def waits_until(console: Console, wait: int) -> int:
    """A loop that polls the timer is sure to go round again after any read up to this time."""
    ticks = console.timer_value
    if wait == UNTIL_ZERO:
        ticks -= 1
    elif wait == UNTIL_POSITIVE:
        ticks -= 128
    elif wait == UNTIL_NEGATIVE and ticks > 128:
        ticks = 0
    return console.timer_set + (max(ticks, 0) << console.timer_shift)

"""Which chip answers an address."""

from .cartridge import place_in_rom, touch
from .portable import compiled, inlined, int64
from .records import Canvas, Console, Game
from .riot import read_riot, write_riot
from .tia import read_tia, write_tia


@inlined
def read(console: Console, game: Game, canvas: Canvas, time: int, address: int) -> int:
    if address & 0x1000:
        touch(console, game, address)
        byte = int64(game.rom[place_in_rom(console, address)])
    elif not address & 0x80:
        byte = read_tia(console, game, canvas, time, address & 0x0F)
    elif address & 0x200:
        byte = read_riot(console, time, address)
    else:
        byte = int64(console.ram[address & 0x7F])
    console.last_byte = byte
    return byte & 0xFF


@inlined
def write(console: Console, game: Game, canvas: Canvas, time: int, address: int, byte: int) -> int:
    """Returns the time at which the processor goes on."""
    console.last_byte = byte
    if address & 0x1000:
        touch(console, game, address)
    elif not address & 0x80:
        return write_tia(console, game, canvas, time, address & 0x3F, byte)
    elif address & 0x200:
        write_riot(console, time, address, byte)
    else:
        console.ram[address & 0x7F] = byte
    return time


@compiled
def read_seldom(console: Console, game: Game, canvas: Canvas, time: int, address: int) -> int:
    """For rare accesses, which are not worth a copy of `read`."""
    return read(console, game, canvas, time, address)


@compiled
def write_seldom(console: Console, game: Game, canvas: Canvas, time: int, address: int, byte: int) -> int:
    return write(console, game, canvas, time, address, byte)

"""ROMs and their bank switching."""

import numpy as np

from .opcodes import COMMON, RANKS
from .portable import compiled, inlined, int64
from .records import MAX_ROM, SLICE, Console, Game
from .riot import UNTIL_FLAG, UNTIL_NEGATIVE, UNTIL_POSITIVE, UNTIL_ZERO

PLAIN, F8, F6, E0, FE = range(5)
BANKING = {"F8": F8, "F6": F6, "E0": E0, "FE": FE}
BANKING_BY_SIZE = {2048: PLAIN, 4096: PLAIN, 8192: F8, 16384: F6}
FIRST_HOT_SPOT = {PLAIN: 0x1000, F8: 0xFF8, F6: 0xFF6, E0: 0xFE0, FE: 0x1000}
START_SLICES = {PLAIN: [0, 1, 2, 3], F8: [4, 5, 6, 7], F6: [0, 1, 2, 3], E0: [4, 5, 6, 7], FE: [0, 1, 2, 3]}

UNDECODED = -1
"""Lower values are `UNDECODED - wait`: the start of a loop that only polls the timer."""
LOADS = (0xAD, 0xAE, 0xAC)
BIT, BPL, BMI, BNE, BEQ = 0x2C, 0x10, 0x30, 0xD0, 0xF0
WAITS_ON_COUNT = {BNE: UNTIL_ZERO, BPL: UNTIL_NEGATIVE, BMI: UNTIL_POSITIVE}
WAITS_ON_FLAG = {BPL: UNTIL_FLAG, BEQ: UNTIL_FLAG}


def insert(game: Game, rom: bytes, banking: str | None) -> None:
    scheme = BANKING_BY_SIZE[len(rom)] if banking is None else BANKING[banking]
    game["banking"] = scheme
    game["first_hot_spot"] = FIRST_HOT_SPOT[scheme]
    game["rom"] = np.resize(np.frombuffer(rom, np.uint8), MAX_ROM)
    game["decoded"] = UNDECODED
    game["decoded"][:MAX_ROM] = _decode(game["rom"], scheme)


def start_slices(game: Game) -> np.ndarray:
    """A console's `slices` when it is switched on."""
    scheme = int(game["banking"])
    upper = SLICE * np.array(START_SLICES[scheme])
    lower = upper + 4 * SLICE * (scheme == FE)
    outside = np.full(4, MAX_ROM)
    return np.concatenate([outside, lower, outside, upper])


def _decode(rom: np.ndarray, scheme: int) -> np.ndarray:
    """A common instruction's rank and three bytes as one word, wherever fetching them has no side effect."""
    following = [np.roll(rom, -ahead).astype(np.int32) for ahead in range(5)]
    opcode, low, high, branch, jump = following
    words = opcode | (low << 8) | (high << 16) | np.array(RANKS)[opcode]
    words[~np.isin(opcode, list(COMMON))] = UNDECODED
    polls = ((low | (high << 8)) & 0x1284 == 0x0284) & (jump == 256 - 5)
    for wants_flag, waits in enumerate([WAITS_ON_COUNT, WAITS_ON_FLAG]):
        for branch_opcode, wait in waits.items():
            loads = np.isin(opcode, LOADS) | ((opcode == BIT) & (branch_opcode in (BPL, BMI)))
            words[polls & loads & (low & 1 == wants_flag) & (branch == branch_opcode)] = UNDECODED - wait
    # Only E0 can put any slice beside any other.
    period = SLICE if scheme == E0 else 4 * SLICE
    safe_bytes = period - (0x1000 - FIRST_HOT_SPOT[scheme]) - 4
    words[np.arange(len(rom)) % period >= safe_bytes] = UNDECODED
    return words


@inlined
def place_in_rom(console: Console, address: int) -> int:
    # The mask tells the compiler that this index is never negative.
    return (int64(console.slices[(address >> 10) & 15]) & 0xFFFF) + (address & (SLICE - 1))


@inlined
def touch(console: Console, game: Game, address: int) -> None:
    """A read or a write of a hot spot switches banks."""
    spot = (address & 0xFFF) - game.first_hot_spot
    if spot >= 0:
        _switch(console, game.banking, spot)


@compiled
def _switch(console: Console, banking: int, spot: int) -> None:
    if banking == E0:
        if spot < 24:
            _map(console, spot >> 3, spot & 7)
    elif spot < (2 if banking == F8 else 4):
        for part in range(4):
            _map(console, part, 4 * spot + part)


@inlined
def _map(console: Console, part: int, rom_slice: int) -> None:
    console.slices[4 + part] = SLICE * rom_slice
    console.slices[12 + part] = SLICE * rom_slice

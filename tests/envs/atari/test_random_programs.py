"""Random cartridges, which reach rules of the hardware that games seldom do. ale-py runs them as Phoenix."""

import ale_py
import numpy as np
import pytest
import torch

from reverie.envs.atari.emulator import boot, registers
from reverie.envs.atari.emulator.game import games
from reverie.envs.atari.emulator.machines import Machines
from reverie.envs.atari.emulator.opcodes import IMMEDIATE, IMPLIED, INSTRUCTIONS, ZERO_PAGE, Family, Op
from reverie.envs.atari.hardware import CPU, open_backend
from tests.envs.marks import emulates

LDA_NUMBER, LDA, LDA_FAR, STA, STA_FAR, ADC, EOR, INC = 0xA9, 0xA5, 0xAD, 0x85, 0x8D, 0x65, 0x45, 0xE6
PHP, PLA, NOP, JMP = 0x08, 0x68, 0xEA, 0x4C
COUNTER = 0x80
SCRATCH = range(0x81, 0xC0)
"""Phoenix's rules read the bytes above these, and the stack lies at the top."""
TIMER = 0x0280
COMPUTING = {
    opcode: instruction.mode
    for opcode, instruction in INSTRUCTIONS.items()
    if instruction.mode in (IMPLIED, IMMEDIATE, ZERO_PAGE)
    and instruction.family in (Family.LOAD, Family.STORE, Family.MODIFY, Family.INTERNAL)
    and instruction.operation != Op.TXS
}


def fold_into_ram(pick):
    address = pick(SCRATCH)
    return [EOR, address, STA, address]


def write_tia(pick):
    register = pick(range(registers.VBLANK, registers.CXCLR + 1))
    value = pick(range(256))
    if register == registers.VBLANK and pick(range(4)):
        return [LDA_NUMBER, value & ~2, STA, register]
    return [LDA_NUMBER, value, *pick([[], [EOR, COUNTER]]), STA, register]


def read_tia(pick):
    return [LDA, pick(range(14)), *fold_into_ram(pick), *pick([[], [STA, registers.CXCLR]])]


def compute(pick):
    opcode = pick(list(COMPUTING))
    operand = {IMPLIED: [], IMMEDIATE: [pick(range(256))], ZERO_PAGE: [pick(SCRATCH)]}[COMPUTING[opcode]]
    return [opcode, *operand, *pick([[], [], [PHP, PLA, *fold_into_ram(pick)]])]


def use_timer(pick):
    if pick(range(3)):
        return [LDA_FAR, *(TIMER + pick(range(8))).to_bytes(2, "little"), *fold_into_ram(pick)]
    return [LDA_NUMBER, pick(range(12)), STA_FAR, *(TIMER + pick(range(0x14, 0x18))).to_bytes(2, "little")]


def wait_for_timer(pick):
    """The loops that the emulator passes over."""
    low, branch = pick([(0x84, 0xD0), (0x84, 0x10), (0x85, 0x10), (0x85, 0xF0)])
    return [LDA_NUMBER, pick(range(2, 30)), STA_FAR, 0x95, 0x02, LDA_FAR, low, 0x02, branch, 0xFB]


def cartridge(seed):
    generator = np.random.default_rng(seed)

    def pick(choices):
        return choices[generator.integers(len(choices))]

    # LDX #FF, TXS, and 0 in the bytes that would end a game.
    code = [0xA2, 0xFF, 0x9A, LDA_NUMBER, 0, STA, 0xCC, INC, COUNTER]
    code += [LDA_NUMBER, 2, STA, registers.VSYNC, *[STA, registers.WSYNC] * 34]
    pieces = [write_tia] * 24 + [read_tia] * 4 + [compute] * 8 + [use_timer] * 3 + [wait_for_timer]
    while len(code) < 3900:
        code += pick(pieces)(pick)
    # 110 blank lines, since ale-py may paint past the beam where a frame stops inside the window.
    code += [LDA_NUMBER, 2, STA, registers.VBLANK, 0xA2, 110, STA, registers.WSYNC, 0xCA, 0xD0, 0xFB]
    code += [LDA_NUMBER, 0, STA, registers.VBLANK, STA, registers.VSYNC, JMP, 0x00, 0xF0]
    return bytes(code).ljust(4092, bytes([NOP])) + bytes([0x00, 0xF0] * 2)


@emulates
@pytest.mark.parametrize("seed", range(40))
def test_ram_and_screen_equal_ale_pys(seed, tmp_path):
    rom = tmp_path / "phoenix.bin"
    rom.write_bytes(cartridge(seed))
    theirs = ale_py.ALEInterface()
    theirs.setFloat("repeat_action_probability", 0.0)
    theirs.loadROM(rom)
    ours = Machines(games()["phoenix"], rom.read_bytes(), 1, CPU, open_backend(CPU))
    boot.load(ours)
    for frame in range(60):
        theirs.act(frame % 18)
        ours.play(torch.tensor([True]), frame % 18)
        assert np.array_equal(ours.ram[0], theirs.getRAM()), frame
        assert np.array_equal(ours.screen[0], theirs.getScreen()), frame
    assert len(np.unique(theirs.getScreen())) > 10

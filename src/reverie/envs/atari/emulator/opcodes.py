"""The 6507's instruction set.

Of the undocumented opcodes it has those that are checked against ale-py. No game is known to run any.
"""

from enum import IntEnum
from typing import NamedTuple

from .portable import inlined

Op = IntEnum(
    "Op",
    "ORA AND EOR ADC SBC CMP CPX CPY BIT LDA LDX LDY LAX NOP STA STX STY SAX ASL ROL LSR ROR DEC INC DCP ISB "
    "BPL BMI BVC BVS BCC BCS BNE BEQ CLC SEC CLI SEI CLV CLD SED TAX TAY TXA TYA TSX TXS INX INY DEX DEY "
    "PHA PHP PLA PLP JMP JSR RTS RTI BRK",
)
Family = IntEnum("Family", "LOAD STORE MODIFY BRANCH INTERNAL STACK JUMP")
# An implied instruction has one byte, the modes up to INDIRECT_Y have two, and the rest three.
IMPLIED, IMMEDIATE, ZERO_PAGE, ZERO_PAGE_X, ZERO_PAGE_Y, INDIRECT_X, INDIRECT_Y = range(7)
ABSOLUTE, ABSOLUTE_X, ABSOLUTE_Y, INDIRECT = range(7, 11)


class Instruction(NamedTuple):
    family: Family
    """The function of instructions.py that carries it out."""
    operation: Op
    mode: int
    cycles: int


@inlined
def size_of(mode: int) -> int:
    return 1 if mode == IMPLIED else 2 if mode <= INDIRECT_Y else 3


_MODES = (IMPLIED, IMMEDIATE, ZERO_PAGE, ZERO_PAGE_X, ZERO_PAGE_Y, ABSOLUTE, ABSOLUTE_X, ABSOLUTE_Y)
_MODES_IN_TABLE = (*_MODES, INDIRECT_X, INDIRECT_Y, INDIRECT)
# Each cell is an opcode and its cycles.
_WITH_OPERANDS = """
            implied #     zp    zp,X  zp,Y  abs   abs,X abs,Y (X)   (),Y  (abs)
load   ORA  -       09:2  05:3  15:4  -     0D:4  1D:4  19:4  01:6  11:5
load   AND  -       29:2  25:3  35:4  -     2D:4  3D:4  39:4  21:6  31:5
load   EOR  -       49:2  45:3  55:4  -     4D:4  5D:4  59:4  41:6  51:5
load   ADC  -       69:2  65:3  75:4  -     6D:4  7D:4  79:4  61:6  71:5
load   SBC  -       E9:2  E5:3  F5:4  -     ED:4  FD:4  F9:4  E1:6  F1:5
load   CMP  -       C9:2  C5:3  D5:4  -     CD:4  DD:4  D9:4  C1:6  D1:5
load   LDA  -       A9:2  A5:3  B5:4  -     AD:4  BD:4  B9:4  A1:6  B1:5
load   LDX  -       A2:2  A6:3  -     B6:4  AE:4  -     BE:4
load   LDY  -       A0:2  A4:3  B4:4  -     AC:4  BC:4
load   CPX  -       E0:2  E4:3  -     -     EC:4
load   CPY  -       C0:2  C4:3  -     -     CC:4
load   BIT  -       -     24:3  -     -     2C:4
load   LAX  -       -     A7:4
load   NOP  -       80:2  04:3
store  STA  -       -     85:3  95:4  -     8D:4  9D:5  99:5  81:6  91:6
store  STX  -       -     86:3  -     96:4  8E:4
store  STY  -       -     84:3  94:4  -     8C:4
store  SAX  -       -     87:3
modify ASL  0A:2    -     06:5  16:6  -     0E:6  1E:7
modify ROL  2A:2    -     26:5  36:6  -     2E:6  3E:7
modify LSR  4A:2    -     46:5  56:6  -     4E:6  5E:7
modify ROR  6A:2    -     66:5  76:6  -     6E:6  7E:7
modify DEC  -       -     C6:5  D6:6  -     CE:6  DE:7
modify INC  -       -     E6:5  F6:6  -     EE:6  FE:7
modify DCP  -       -     C7:5
modify ISB  -       -     E7:5
jump   JMP  -       -     -     -     -     4C:3  -     -     -     -     6C:5
jump   JSR  -       -     -     -     -     20:6
jump   RTS  60:6
jump   RTI  40:6
jump   BRK  00:7
stack  PHA  48:3
stack  PHP  08:3
stack  PLA  68:4
stack  PLP  28:4
"""
_BRANCHES = "BPL 10, BMI 30, BVC 50, BVS 70, BCC 90, BCS B0, BNE D0, BEQ F0"
_INTERNAL = (
    "CLC 18, SEC 38, CLI 58, SEI 78, CLV B8, CLD D8, SED F8, TAX AA, TAY A8, TXA 8A, TYA 98, TSX BA, TXS 9A, "
    "INX E8, INY C8, DEX CA, DEY 88, NOP EA"
)
NOP = 0xEA
"""What any other opcode does."""


def _instruction_set() -> dict[int, Instruction]:
    instructions = {}
    for row in _WITH_OPERANDS.strip().splitlines()[1:]:
        family, name, *cells = row.split()
        for mode, cell in zip(_MODES_IN_TABLE, cells, strict=False):
            if cell != "-":
                opcode, cycles = cell.split(":")
                instructions[int(opcode, 16)] = Instruction(
                    Family[family.upper()], Op[name], mode, int(cycles)
                )
    for kind, mode, entries in [(Family.BRANCH, IMMEDIATE, _BRANCHES), (Family.INTERNAL, IMPLIED, _INTERNAL)]:
        for entry in entries.split(", "):
            name, opcode = entry.split()
            instructions[int(opcode, 16)] = Instruction(kind, Op[name], mode, 2)
    return instructions


INSTRUCTIONS = _instruction_set()

# How often in a thousand instructions each of the commonest opcodes runs, over a frame of each standard game.
_COUNTS = """
85:211 B1:49 A5:40 D0:37 10:30 A9:28 F0:26 88:25 B0:25 86:24 A4:22 EA:22 CA:20 84:20 B9:18 90:18 B5:17 29:17
BD:15 4A:14 A6:14 C4:14 0A:13 4C:13 8A:13 C9:13 A8:12 30:11 38:11 C6:11 A2:11 C0:10 E5:10 AA:9 E4:9 C8:9
95:8 A0:8 E8:7 98:7 25:6 18:6 E0:6 E9:5 60:5 20:5 E6:5 8D:4 24:4 68:4 08:4 65:4 45:4 C5:3 05:3 AD:3 D5:3
6C:3 49:3 BE:3 69:3 48:2 9A:2 2A:1 99:1 70:1 75:1 A1:1 BC:1 B4:1 50:1 BA:1 94:1 09:1 3D:1 46:1 D9:1 26:1
7D:1 11:1
"""
COMMON = {int(entry[:2], 16): int(entry[3:]) for entry in _COUNTS.split()}
RANK_SHIFT = 24
RANKS = [[*COMMON, opcode].index(opcode) << RANK_SHIFT for opcode in range(256)]
"""What a decoded instruction carries above its three bytes."""

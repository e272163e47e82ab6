"""The TIA's registers, under the names of its manual."""

VSYNC, VBLANK, WSYNC, RSYNC, NUSIZ0, NUSIZ1, COLUP0, COLUP1 = range(0x08)
COLUPF, COLUBK, CTRLPF, REFP0, REFP1, PF0, PF1, PF2 = range(0x08, 0x10)
RESP0, RESP1, RESM0, RESM1, RESBL = range(0x10, 0x15)
GRP0, GRP1, ENAM0, ENAM1, ENABL = range(0x1B, 0x20)
HMP0, HMP1, HMM0, HMM1, HMBL, VDELP0, VDELP1, VDELBL = range(0x20, 0x28)
RESMP0, RESMP1, HMOVE, HMCLR, CXCLR = range(0x28, 0x2D)

ALWAYS_ACT = (VSYNC, NUSIZ0, NUSIZ1, RESP0, RESP1, RESM0, RESM1, RESBL, GRP0, GRP1, HMOVE, HMCLR, CXCLR)
"""A write to these matters even if it repeats the last. They hold -1, which no byte equals."""

USED_BITS = {
    **dict.fromkeys(ALWAYS_ACT, 0xFF),
    **dict.fromkeys([COLUP0, COLUP1, COLUPF, COLUBK], 0xFE),
    **dict.fromkeys([REFP0, REFP1], 0x08),
    **dict.fromkeys([ENAM0, ENAM1, ENABL, RESMP0, RESMP1], 0x02),
    **dict.fromkeys([PF0, HMP0, HMP1, HMM0, HMM1, HMBL], 0xF0),
    **dict.fromkeys([PF1, PF2], 0xFF),
    **dict.fromkeys([VDELP0, VDELP1, VDELBL], 0x01),
    VBLANK: 0x82,
    CTRLPF: 0x37,
}
"""Sound has none, so its writes cost nothing."""

"""The memory of a console, of a game and of a picture. Compiled code gets a record as one pointer."""

from typing import Any

import numpy as np

Console = Any
Game = Any
Canvas = Any

WIDTH = 160
HEIGHT = 210
SIDE = 84
LINE_CYCLES = 76
LINE_CLOCKS = 228
HBLANK = 68
GROUPS = WIDTH // 8
"""Eight pixels make a group, which is painted as one word. Four make a cell, the playfield's unit."""

# In the order of their registers.
PLAYER_0, PLAYER_1, MISSILE_0, MISSILE_1, BALL, PLAYFIELD = range(6)
MOVABLE = 5
LAYOUTS = 16
"""Where an object's copies lie: the 8 values of NUSIZ, and the same without the first copy."""
SLICE = 1024
MAX_ROM = 16 * SLICE
MAX_PROGRAM = 128


def record(**fields: Any) -> np.dtype:
    """A number is a count of int64 values, and a pair is a type and a count."""
    columns: list[Any] = []
    for name, field in fields.items():
        if field == 1:
            columns.append((name, np.int64))
        else:
            columns.append((name, np.int64, field) if isinstance(field, int) else (name, *field))
    return np.dtype(columns, align=True)


CONSOLE = record(
    ram=(np.uint8, 128),
    # Where each 1 kB of addresses, by bits 13 to 10, starts in the ROM.
    slices=(np.int16, 16),
    # The processor. `sign_zero` is the last result: zero in its low byte, negative by bit 7 or 8.
    a=1,
    x=1,
    y=1,
    sign_zero=1,
    carry=1,
    pc=1,
    stack=1,
    overflow=1,
    decimal=1,
    interrupts_off=1,
    last_byte=1,
    # The frame. Times are in cycles since its line 0, and clocks are three to a cycle.
    time=1,
    frame_began=1,
    instruction_limit=1,
    unfinished=1,
    vsync_deadline=1,
    drawing=1,
    front=1,
    resets=1,
    # The timer and the ports.
    timer_value=1,
    timer_shift=1,
    timer_set=1,
    timer_seen=1,
    timer_lag=1,
    port_direction=1,
    joysticks=1,
    switches=1,
    buttons=2,
    resistances=4,
    paddles_released=1,
    # The TIA as it was written.
    registers=(np.int16, 64),
    graphics=2,
    old_graphics=2,
    old_ball=1,
    sizes=2,
    positions=MOVABLE,
    hidden=2,
    reflected=1,
    last_hmove=1,
    hmove_blank=1,
    starfield=1,
    star_phase=1,
    star_look=1,
    # The TIA as the beam needs it. See objects.py.
    styles=2,
    shapes=MOVABLE,
    origins=MOVABLE,
    footprints=MOVABLE,
    cells=MOVABLE + 1,
    touches=MOVABLE + 1,
    last_access=1,
    beam=1,
    line_start=1,
    row=1,
    # The game's rules. See formulas.py.
    variables=6,
    operands=(np.int32, 16),
)

GAME = record(
    # One more slice stands for the addresses outside the cartridge.
    decoded=(np.int32, MAX_ROM + SLICE),
    rom=(np.uint8, MAX_ROM),
    banking=1,
    first_hot_spot=1,
    first_line=1,
    window_end=1,
    hmove_blanks=1,
    agents_paddle=1,
    # By action: what the ports read, and how the agent's paddle turns.
    joysticks=18,
    left_button=18,
    right_button=18,
    turns=18,
    program=(np.int32, 2 * MAX_PROGRAM),
    program_length=1,
    # The same for every game. See tables.py.
    byte_functions=(np.int16, 8 * 256),
    instruction_families=(np.uint8, 256),
    instruction_operations=(np.uint8, 256),
    instruction_modes=(np.uint8, 256),
    instruction_cycles=(np.uint8, 256),
    used_bits=(np.uint8, 64),
    reversed=(np.uint8, 256),
    shifts=(np.uint8, LAYOUTS * 2 * WIDTH),
    overtaking=(np.uint8, 8 * WIDTH),
    motions=(np.uint8, LINE_CYCLES * 16),
    footprints=LAYOUTS * WIDTH,
    stretched=6 * 256,
    byte_masks=256,
    cell_masks=4,
    inks=256,
    first_columns=(np.uint8, SIDE),
    column_weights=(np.uint8, 3 * SIDE),
)

PIXELS = HEIGHT * WIDTH
CANVAS = np.dtype(
    {
        "names": ["words", "pixels"],
        "formats": [(np.int64, PIXELS // 8), (np.uint8, PIXELS)],
        "offsets": [0, 0],
    },
    align=True,
)

SCRATCH = record(screens=(CANVAS, 2), sums=(np.uint16, WIDTH), start=1, drawn=1)
"""What a step's picture is made from: the `start` state that was taken, or else `drawn` screens."""

SETTINGS = record(
    actions=18,
    action_count=1,
    # Out of 2 ** 24.
    stickiness=1,
    life_loss=1,
    max_frames=1,
    shows_ram=1,
    # The pool has this many start states for each boot.
    delays=1,
)

SLOT = record(random=1, held_action=1, frames=1, ended=1, episodes=1)

"""A game: its entry in games.toml, and the records that the kernels need of it."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from . import cartridge, controls
from .formulas import install_rules
from .opcodes import INSTRUCTIONS, NOP
from .palette import GREY
from .records import CONSOLE, GAME, HEIGHT, LINE_CLOCKS, SLICE, WIDTH
from .registers import ALWAYS_ACT
from .tables import tables
from .tia import NEVER


@dataclass(frozen=True, kw_only=True)
class GameFacts:
    rules: dict[str, str]
    actions: list[int] = field(default_factory=lambda: list(range(controls.ACTIONS)))
    """The minimal action set."""
    banking: str | None = None
    """Where the ROM's size does not tell it."""
    controller: str = "left-joystick"
    ignores_fire: bool = False
    """Every action with FIRE is NOOP."""
    first_line: int = 34
    hmove_blanks: bool = True
    probe_difficulty: int = 0
    """The difficulty switches while ale-py finds out the TV format."""
    initial_lives: int = 0
    initial_memory: int = 0
    setup: list[dict[str, Any]] = field(default_factory=list)
    """What selects the default mode in a reset. See boot.py."""
    start: dict[str, int] | None = None
    """The action that ends a reset, and for how many frames."""

    @property
    def all_actions(self) -> list[int]:
        actions = range(controls.ACTIONS)
        return [action for action in actions if not (self.ignores_fire and controls.fires(action))]


@cache
def games() -> dict[str, GameFacts]:
    entries = tomllib.loads(resources.files(__package__).joinpath("games.toml").read_text(encoding="utf-8"))
    return {name: GameFacts(**entry) for name, entry in entries.items()}


def game_record(facts: GameFacts, rom: bytes, grey: bool = False) -> np.ndarray:
    """An array of one record. With `grey`, screens hold grey levels in place of palette values."""
    records = np.zeros(1, GAME)
    game = records[0]
    cartridge.insert(game, rom, facts.banking)
    controls.wire(game, facts.controller, facts.ignores_fire)
    install_rules(game, facts.rules)
    game["first_line"] = facts.first_line
    game["window_end"] = (facts.first_line + HEIGHT) * LINE_CLOCKS
    game["hmove_blanks"] = facts.hmove_blanks
    for name, table in tables().items():
        game[name] = table
    instructions = [INSTRUCTIONS.get(opcode, INSTRUCTIONS[NOP]) for opcode in range(256)]
    for column, name in enumerate(["families", "operations", "modes", "cycles"]):
        game[f"instruction_{name}"] = [instruction[column] for instruction in instructions]
    levels = GREY if grey else np.arange(256, dtype=np.uint8)
    game["inks"] = levels.repeat(8).view(np.int64)
    return records


def switched_on(facts: GameFacts, game: Any) -> np.ndarray:
    """An array of one console as a reset leaves it, but for its RAM and its timer."""
    records = np.zeros(1, CONSOLE)
    console = records[0]
    console["slices"] = cartridge.start_slices(game)
    vector = int(console["slices"][15]) + SLICE - 4
    console["pc"] = int.from_bytes(game["rom"][vector : vector + 2], "little")
    console["stack"] = 0xFF
    console["sign_zero"] = 1
    console["vsync_deadline"] = NEVER
    console["timer_shift"] = 6
    console["resistances"] = controls.RESISTANCES[facts.controller]
    console["registers"][list(ALWAYS_ACT)] = -1
    console["origins"] = WIDTH
    console["footprints"] = game["footprints"][0]
    return records

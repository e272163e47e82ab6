"""The names of the games, and the protocol under which one is played."""

import re
from typing import Any, Literal

from reverie.core.errors import ReverieError, require, unknown
from reverie.core.options import Options, option

PREFIX = "atari/"
FRAME_SKIP = 4
FRAME_STACK = 4
SIDE = 84
# Gymnasium's ids, and how often each repeats the previous action.
STICKINESS_OF_IDS = {r"ALE/(\w+)-v5": 0.25, r"(\w+)NoFrameskip-v4": 0.0}


class EmulatorOptions(Options):
    """They change the speed, and never the results."""

    threads: int | None = option(
        None, "CPU threads that emulate; by default one for each core.", low=1, high=1024
    )
    consoles_per_block: int = option(1, "Consoles in a CUDA block, a thread each.", low=1, high=256)


class AtariProtocol(EmulatorOptions):
    """Scores are comparable only under equal protocols, so a run records all of these."""

    backend: Literal["auto", "native", "ale"] = option(
        "auto", "Reverie's emulator where it is proven, else ale-py."
    )
    on_cpu: bool = option(False, "Emulate on the CPU even where the device is a GPU.")
    obs_type: Literal["screen", "ram"] = option("screen", "Grey pictures, or the console's 128 bytes.")
    sticky: float = option(0.0, "Chance, on each frame, that the previous action is repeated.", low=0, high=1)
    noop_max: int = option(30, "An episode starts with fewer than this many idle frames.", low=0, high=10_000)
    fire_reset: bool = option(False, "Press FIRE when an episode starts.")
    life_loss: bool = option(False, "A lost life is terminal for learning. The game goes on.")
    max_frames: int = option(108_000, "Truncate a game after this many frames.", low=1, high=2**31 - 1)
    full_action_space: bool = option(False, "Offer all 18 actions, not only the game's own.")


def game_of(name: Any) -> tuple[str, float] | None:
    """The ROM that an env's name stands for, and its own stickiness. None if it is no Atari name."""
    if not isinstance(name, str):
        return None
    if name.lower().startswith(PREFIX):
        return snake_case(name[len(PREFIX) :]), 0.0
    for pattern, sticky in STICKINESS_OF_IDS.items():
        if match := re.fullmatch(pattern, name):
            return snake_case(match[1]), sticky
    return None


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|-", "_", name).lower()


def find_rom(game: str) -> str:
    """ale-py's own spelling of a game that it can play."""
    ale_py = require("ale_py", "atari")
    roms = {rom.replace("_", ""): rom for rom in ale_py.roms.get_all_rom_ids()}
    rom = roms.get(game.replace("_", ""))
    if rom is None:
        raise unknown("env", PREFIX + game, [PREFIX + known for known in roms.values()])
    # Loading such a ROM would end the whole process.
    if ale_py.ALEInterface.isSupportedROM(ale_py.roms.get_rom_path(rom)) is None:
        raise ReverieError(f"ale-py ships the ROM of {rom}, but cannot play it with one player.")
    return str(rom)

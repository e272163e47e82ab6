"""Where the emulator gets its ROMs, its threads and its device."""

import importlib.util
from functools import cache

import torch
from torch import Tensor

from reverie.core.devices import check_fits, usable_cores
from reverie.core.errors import ReverieError, install_hint, require, warn
from reverie.envs.atari.emulator.backend import Backend, backend_for
from reverie.envs.atari.emulator.game import GameFacts, games
from reverie.envs.atari.emulator.memory import Records

CPU = torch.device("cpu")
MAX_CONSOLES = 2**20


def facts_of(game: str) -> GameFacts:
    if game not in games():
        raise ReverieError(
            f"Reverie's emulator plays the {len(games())} standard games, and {game} is not one of them. "
            f"atari/{game} with backend='ale' plays it on ale-py."
        )
    return games()[game]


@cache
def rom_of(game: str) -> bytes:
    return bytes(require("ale_py", "atari").roms.get_rom_path(game).read_bytes())


def has_cuda_compiler() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


def emulating_device(device: torch.device, on_cpu: bool) -> torch.device:
    """Numba compiles for CUDA and for the CPU alone."""
    if on_cpu or device.type != "cuda":
        return CPU
    if not has_cuda_compiler():
        warn(f"Atari is emulated on the CPU, as CUDA needs an extra. {install_hint('atari-cuda')}")
        return CPU
    return device


def open_backend(device: torch.device, threads: int | None = None, consoles_per_block: int = 1) -> Backend:
    require("numba", "atari")
    if device.type == "cuda":
        require("numba_cuda", "atari-cuda")
    return backend_for(device, threads or usable_cores(), consoles_per_block)


def check_state(records: Records, fields: dict[str, Tensor]) -> None:
    for name in records.dtype.names or ():
        if getattr(fields.get(name), "shape", None) != records[name].shape:
            raise ReverieError(f"That state lacks a tensor '{name}' of the shape {[*records[name].shape]}.")


def check_room(count: int, bytes_each: int, device: torch.device) -> None:
    if not 1 <= count <= MAX_CONSOLES:
        raise ReverieError(f"There can be 1 to {MAX_CONSOLES:,} consoles, not {count:,}.")
    check_fits(count * bytes_each, device, f"A batch of {count:,} consoles", "Use fewer.")

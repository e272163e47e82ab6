"""The pool of states from which episodes start: boot by boot, and then by the number of idle frames.

A game's reset takes 68 frames or more, which would stall a batch. So a few successive resets are played
once. They differ in some games, because the old RAM and the timer leak through.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from reverie.compile import cache as disk
from reverie.envs.atari.emulator import boot
from reverie.envs.atari.emulator.controls import FIRE, NOOP
from reverie.envs.atari.emulator.formulas import OVER
from reverie.envs.atari.emulator.machines import Machines
from reverie.envs.atari.emulator.picture import shrink_screen
from reverie.envs.atari.emulator.portable import digest_of_sources
from reverie.envs.atari.hardware import facts_of, open_backend, rom_of

Tensors = dict[str, Tensor]
MAX_BOOTS = 8
POOL_SIZE = 256
"""Where there are many numbers of idle frames, there are fewer boots."""


def loaded(game: str, device: torch.device) -> Tensors:
    """The `consoles` and `screens` of one machine that has just loaded the game."""
    return _kept(_load, game, device=device)


def starts_of(game: str, delays: int, fires: bool, shows_ram: bool, device: torch.device) -> Tensors:
    """The `consoles`, and in `views` their first observations, flat."""
    return _kept(play_starts, game, delays, fires, shows_ram, device=device)


def _kept(make: Callable[..., Tensors], game: str, *options: Any, device: torch.device) -> Tensors:
    """Every device makes the same. It is kept on disk, as a GPU takes seconds over one console's frames."""
    makers = (digest_of_sources(), Path(__file__).read_bytes(), make.__name__)
    key = repr((makers, facts_of(game), rom_of(game), options))
    name = "starts-" + hashlib.sha256(key.encode()).hexdigest()[:32]
    stored = disk.read(name)
    if stored is None:
        stored = safetensors.torch.save(make(game, *options, device))
        disk.write(name, stored)
    return safetensors.torch.load(stored)


def _switched_on(game: str, device: torch.device) -> Machines:
    machine = Machines(facts_of(game), rom_of(game), 1, device, open_backend(device))
    boot.load(machine)
    return machine


def _load(game: str, device: torch.device) -> Tensors:
    machine = _switched_on(game, device)
    return {"consoles": machine.consoles.raw.cpu(), "screens": machine.screens.cpu()}


def play_starts(game: str, delays: int, fires: bool, shows_ram: bool, device: torch.device) -> Tensors:
    machine = _switched_on(game, device)
    it = torch.ones(1, dtype=torch.bool, device=device)
    consoles = []
    views = []
    for _ in range(min(max(POOL_SIZE // delays, 1), MAX_BOOTS)):
        boot.reset(machine, it)
        if fires:
            machine.play(it, FIRE)
        for delay in range(delays):
            # As in ale-py, FIRE takes the place of the first idle frame.
            if delay > fires:
                machine.play(it, NOOP)
            if machine.variables[0, OVER]:
                boot.reset(machine, it)
            consoles.append(machine.consoles.raw[0].clone())
            views.append(machine.ram[0].clone() if shows_ram else _picture(machine))
    return {"consoles": torch.stack(consoles).cpu(), "views": torch.stack(views).cpu()}


def _picture(machine: Machines) -> Tensor:
    return torch.from_numpy(shrink_screen(machine.screen[0].numpy(force=True))).flatten()

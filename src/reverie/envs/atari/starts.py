"""The pool of states from which the env's episodes start.

A game's reset takes 68 frames or more, which would stall a batch. So a few successive resets are played once,
and the state is kept after each number of idle frames. Successive resets differ in some games, because the
old RAM and the timer leak through.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from reverie.envs.atari.emulator import boot
from reverie.envs.atari.emulator.controls import FIRE, NOOP
from reverie.envs.atari.emulator.formulas import OVER
from reverie.envs.atari.emulator.machines import Machines
from reverie.envs.atari.emulator.picture import shrink_screen
from reverie.envs.atari.hardware import CPU, facts_of, open_backend, rom_of

MAX_BOOTS = 8
POOL_SIZE = 256
"""Where there are many numbers of idle frames, there are fewer boots."""


@dataclass(frozen=True)
class Starts:
    """Boot by boot, and within a boot by the number of idle frames."""

    consoles: Tensor
    views: Tensor
    """Each one's first observation, flat."""


@lru_cache(maxsize=8)
def starts_of(game: str, delays: int, fires: bool, shows_ram: bool) -> Starts:
    machine = Machines(facts_of(game), rom_of(game), 1, CPU, open_backend(CPU))
    it = torch.ones(1, dtype=torch.bool)
    boot.load(machine)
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
    return Starts(torch.stack(consoles), torch.stack(views))


def _picture(machine: Machines) -> Tensor:
    return torch.from_numpy(shrink_screen(machine.screen[0].numpy())).flatten()

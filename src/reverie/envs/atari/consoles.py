"""Bare consoles, a frame at a time, with no preprocessing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core.coercion import coerce
from reverie.core.devices import resolve_device
from reverie.core.errors import ReverieError
from reverie.core.protocols import State
from reverie.envs.atari.emulator import boot
from reverie.envs.atari.emulator.formulas import LIVES, OVER, REWARD
from reverie.envs.atari.emulator.machines import Machines
from reverie.envs.atari.emulator.records import CANVAS, CONSOLE
from reverie.envs.atari.games import EmulatorOptions, find_rom, game_of, snake_case
from reverie.envs.atari.hardware import check_room, check_state, facts_of, open_backend, rom_of
from reverie.envs.atari.starts import loaded


class Consoles:
    """`n` consoles in the state that `ALEInterface` has after `loadROM`, with sticky actions off.

    Takes `threads` for the CPU and `consoles_per_block` for CUDA. Every tensor that it gives is a copy.
    """

    def __init__(self, game: str, n: int, device: str | torch.device = "cpu", **options: Any) -> None:
        named = game_of(game)
        self.game = find_rom(snake_case(str(game)) if named is None else named[0])
        self.device = resolve_device(device)
        if self.device.type not in ("cpu", "cuda"):
            raise ReverieError(f"Consoles run on the CPU or on CUDA, not on {self.device}.")
        self._options = EmulatorOptions(**options)
        facts = facts_of(self.game)
        self.minimal_actions = torch.tensor(facts.actions, device=self.device)
        """What each index stands for, among the joystick's 18 actions."""
        self._machines = self._empty(coerce("n", int, n))
        first = loaded(self.game, self.device)
        self._machines.consoles.raw[:] = first["consoles"].to(self.device)
        self._machines.screens[:] = first["screens"].to(self.device)

    def __getstate__(self) -> State:
        return {"options": self._options.given | {"device": self.device}, "state": self.save()}

    def __setstate__(self, saved: State) -> None:
        state = saved["state"]
        Consoles.__init__(self, state["game"], len(state["screens"]), **saved["options"])
        self.restore(state)

    def __len__(self) -> int:
        return self._machines.count

    @property
    def ram(self) -> Tensor:
        """uint8 `[n, 128]`."""
        return self._machines.ram.clone()

    @property
    def screen(self) -> Tensor:
        """uint8 `[n, 210, 160]` palette values."""
        return self._machines.screen

    @property
    def game_over(self) -> Tensor:
        return self._machines.variables[:, OVER] != 0

    @property
    def lives(self) -> Tensor:
        return self._machines.variables[:, LIVES] * ~self.game_over

    def act(self, indices: Any) -> Tensor:
        """Advance one frame, and return the rewards. A console whose game is over stands still."""
        actions = self.minimal_actions[self._indices("action", indices, len(self.minimal_actions), len(self))]
        playing = ~self.game_over
        self._machines.play(playing, actions)
        return (self._machines.variables[:, REWARD] * playing).float()

    def reset(self, mask: Any = None) -> None:
        """What `reset_game` does, where `mask` is true or else everywhere."""
        chosen = self._mask(mask)
        if chosen.any():
            boot.reset(self._machines, chosen)

    def save(self) -> State:
        """The whole state, as tensors."""
        machines = self._machines
        return {
            "game": self.game,
            "consoles": machines.consoles.by_name(),
            "screens": machines.screens.clone(),
        }

    def restore(self, state: State, mask: Any = None) -> None:
        """Go back to what `save` gave, where `mask` is true or else everywhere."""
        if not isinstance(state, dict) or set(state) != {"game", "consoles", "screens"}:
            raise ReverieError("restore takes what Consoles.save gave.")
        if (state["game"], len(state["screens"])) != (self.game, len(self)):
            raise ReverieError(
                f"That state is of {len(state['screens']):,} consoles of {state['game']}, "
                f"and these are {len(self):,} of {self.game}."
            )
        chosen = self._mask(mask)
        check_state(self._machines.consoles, state["consoles"])
        self._machines.consoles.assign(state["consoles"], chosen)
        self._machines.screens[chosen] = state["screens"].to(self.device)[chosen]

    def clone(self, indices: Any = None) -> "Consoles":
        """Independent copies of all the consoles, or of those at `indices`, which may repeat."""
        rows = self._indices("console", range(len(self)) if indices is None else indices, len(self))
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._machines = self._empty(len(rows))
        twin._machines.consoles.raw[:] = self._machines.consoles.raw[rows]
        twin._machines.screens[:] = self._machines.screens[rows]
        return twin

    def _empty(self, count: int) -> Machines:
        check_room(count, CONSOLE.itemsize + 2 * CANVAS.itemsize, self.device)
        backend = open_backend(self.device, self._options.threads, self._options.consoles_per_block)
        return Machines(facts_of(self.game), rom_of(self.game), count, self.device, backend)

    def _indices(self, what: str, given: Any, choices: int, count: int | None = None) -> Tensor:
        indices = self._tensor(f"{what} indices", given)
        if indices.ndim != 1 or count not in (None, len(indices)) or not len(indices):
            raise ReverieError(f"The {what} indices need the shape [{count or 'k'}], not {[*indices.shape]}.")
        if indices.is_floating_point() or indices.dtype == torch.bool:
            raise ReverieError(f"The {what} indices must be whole numbers, not {indices.dtype}.")
        indices = indices.long()
        if what == "action" and torch.is_tensor(given) and given.is_cuda:
            # A look at the values would stall the stream.
            return indices.clamp(0, choices - 1)
        outside = indices[(indices < 0) | (indices >= choices)]
        if len(outside):
            raise ReverieError(
                f"The {what} indices go from 0 to {choices - 1}, and one is {int(outside[0])}."
            )
        return indices

    def _tensor(self, what: str, given: Any) -> Tensor:
        try:
            return torch.as_tensor(given if torch.is_tensor(given) else np.array(given), device=self.device)
        except (TypeError, ValueError):
            raise ReverieError(
                f"The {what} must be a tensor, an array or a flat list, not {given!r:.60}."
            ) from None

    def _mask(self, given: Any) -> Tensor:
        if given is None:
            return torch.ones(len(self), dtype=torch.bool, device=self.device)
        mask = self._tensor("mask", given)
        if mask.dtype != torch.bool or mask.shape != (len(self),):
            raise ReverieError(f"The mask must be [{len(self)}] booleans, not {[*mask.shape]} {mask.dtype}.")
        return mask

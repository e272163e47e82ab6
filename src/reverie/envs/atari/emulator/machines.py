"""A batch of consoles with their screens, and the frames that they are told to run."""

import torch
from torch import Tensor

from . import jobs
from .backend import Backend
from .controls import NO_SWITCH
from .game import GameFacts, game_record, switched_on
from .memory import Records
from .records import CANVAS, CONSOLE, HEIGHT, WIDTH


class Machines:
    """They start with empty memory. `boot.load` switches them on."""

    def __init__(
        self, facts: GameFacts, rom: bytes, count: int, device: torch.device, backend: Backend
    ) -> None:
        self.facts = facts
        self.count = count
        self.device = device
        self.backend = backend
        game = game_record(facts, rom)
        self.fresh = Records.of(switched_on(facts, game[0]), device)
        self.consoles = Records.zeros(count, CONSOLE, device)
        self._game = Records.of(game, device)
        canvases = Records.zeros(2 * count, CANVAS, device)
        self.screens = canvases.raw.view(count, 2, HEIGHT, WIDTH)
        self.ram = self.consoles["ram"]
        self.variables = self.consoles["variables"]
        self._shared = tuple(backend.share(each) for each in (self._game, self.consoles, canvases))

    @property
    def screen(self) -> Tensor:
        return self.screens[torch.arange(self.count, device=self.device), self.consoles["front"]]

    def play(self, chosen: Tensor, action: Tensor | int, frames: int = 1, switches: int = NO_SWITCH) -> None:
        """Run the consoles where `chosen` is true. An action is one of all 18."""
        actions = self.backend.share(torch.where(chosen, action, jobs.SITS_OUT))
        self.backend.launch(jobs.play, self.count, (*self._shared, actions, switches, frames))

"""Returns and lengths of episodes, in the task's own rewards."""

from dataclasses import dataclass

import torch
from torch import Tensor

from reverie.core.devices import widest_float
from reverie.core.protocols import State
from reverie.core.records import Spec, Step


@dataclass
class Episode:
    slot: int
    total: float
    length: int
    info: dict[str, float]
    """The last value that the episode reported for each of `spec.info_keys`; NaN if none."""


class EpisodeTotals:
    """An episode counts once its `last` step arrives. One that a `first` cuts short is left out."""

    def __init__(self, spec: Spec) -> None:
        self.total = torch.zeros(spec.num_envs, dtype=widest_float(spec.device), device=spec.device)
        self.length = torch.zeros(spec.num_envs, dtype=torch.int64, device=spec.device)
        self.info = {key: torch.full_like(self.total, torch.nan) for key in spec.info_keys}
        self.finished: list[Episode] = []

    def restart(self, first: Tensor) -> None:
        self.total.masked_fill_(first, 0)
        self.length.masked_fill_(first, 0)
        for values in self.info.values():
            values.masked_fill_(first, torch.nan)

    def add(self, step: Step) -> None:
        """Count a step whose idle slots have no reward. A `first` slot is restarted afterwards."""
        self.total += step.reward
        self.length += step.ready
        for key, values in self.info.items():
            reported = step.info[key].to(values.dtype)
            values.copy_(torch.where(step.ready & ~reported.isnan(), reported, values))

    def finish(self, slots: Tensor) -> None:
        chosen = slots.nonzero().squeeze(1)
        columns = [column[chosen].tolist() for column in (self.total, self.length, *self.info.values())]
        for slot, total, length, *info in zip(chosen.tolist(), *columns, strict=True):
            self.finished.append(Episode(slot, total, length, dict(zip(self.info, info, strict=True))))

    def take_finished(self) -> list[Episode]:
        finished, self.finished = self.finished, []
        return finished

    def state_dict(self) -> State:
        return {"total": self.total, "length": self.length, "info": self.info}

    def load_state_dict(self, state: State) -> None:
        self.total.copy_(state["total"])
        self.length.copy_(state["length"])
        for key, values in self.info.items():
            values.copy_(state["info"][key])

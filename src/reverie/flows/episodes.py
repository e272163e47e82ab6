"""Returns and lengths of episodes, in the task's own rewards."""

from dataclasses import dataclass

import torch
from torch import Tensor

from reverie.compile.control import on_host, when
from reverie.core.devices import widest_float
from reverie.core.graphs import Graphs
from reverie.core.protocols import State
from reverie.core.records import Spec, Step

WAITING_EPISODES = 256


@dataclass
class Episode:
    slot: int
    total: float
    length: int
    info: dict[str, float]
    """For each of `spec.info_keys`: the last value that the episode reported, or their sum; NaN if none."""
    cost: float | None = None


class EpisodeTotals:
    """An episode counts once its `last` step arrives. One that a `first` cuts short is left out."""

    def __init__(self, spec: Spec) -> None:
        self.total = torch.zeros(spec.num_envs, dtype=widest_float(spec.device), device=spec.device)
        self.length = torch.zeros(spec.num_envs, dtype=torch.int64, device=spec.device)
        self.info = {key: torch.full_like(self.total, torch.nan) for key in spec.info_keys}
        self._summed_keys, self._cost_key = spec.summed_keys, spec.cost_key
        # A row for each episode that has ended: its slot, total, length and infos. Row 0 is a spare.
        self._ended = self.total.new_zeros(1 + WAITING_EPISODES + spec.num_envs, 3 + len(self.info))
        self._cursor = torch.zeros((), dtype=torch.int64, device=spec.device)
        self.waiting = torch.tensor(0)
        """How many of those rows are filled."""
        self._finished: list[Episode] = []

    @property
    def finished(self) -> list[Episode]:
        self._make_room()
        return self._finished

    def expect(self, ticks: int) -> None:
        """Before any has ended: make room for the episodes of so many ticks between two counts."""
        self._ended = self._ended.new_zeros(
            1 + WAITING_EPISODES + ticks * len(self.total), 3 + len(self.info)
        )

    def add(self, step: Step) -> None:
        """Count a step whose idle slots have no reward."""
        self.total.copy_(torch.where(step.first, 0.0, self.total + step.reward))
        self.length.copy_(torch.where(step.first, 0, self.length + step.ready))
        for key, values in self.info.items():
            reported = step.info[key].to(values.dtype)
            if key in self._summed_keys:
                reported = reported + torch.where(values.isnan(), 0.0, values)
            latest = torch.where(step.ready & ~reported.isnan(), reported, values)
            values.copy_(torch.where(step.first, torch.nan, latest))

    def finish(self, graphs: Graphs, slots: Tensor, count: Tensor) -> None:
        """End the episodes of the `count` slots that are marked."""
        graphs.call(self.note_ends, slots)
        self.count_ends(count)

    def count_ends(self, count: Tensor | int) -> None:
        self.waiting += count
        when(self.waiting >= WAITING_EPISODES, lambda: on_host(self._make_room))

    def take_finished(self) -> list[Episode]:
        finished, self._finished = self.finished, []
        return finished

    def note_ends(self, slots: Tensor) -> None:
        ranks = slots.cumsum(0)
        numbers = torch.arange(len(slots), device=slots.device)
        columns = (numbers, self.total, self.length, *self.info.values())
        rows = torch.stack([column.to(self.total.dtype) for column in columns], dim=1)
        self._ended.index_copy_(0, torch.where(slots, self._cursor + ranks, 0), rows)
        self._cursor += ranks[-1]

    def _make_room(self) -> None:
        if not (count := int(self.waiting)):
            return
        for slot, total, length, *info in self._ended[1 : 1 + count].tolist():
            reported = dict(zip(self.info, info, strict=True))
            cost = None if self._cost_key is None else reported[self._cost_key]
            self._finished.append(Episode(int(slot), total, int(length), reported, cost))
        self.waiting.zero_()
        self._cursor.zero_()

    def state_dict(self) -> State:
        return {"total": self.total, "length": self.length, "info": self.info}

    def load_state_dict(self, state: State) -> None:
        self.total.copy_(state["total"])
        self.length.copy_(state["length"])
        for key, values in self.info.items():
            values.copy_(state["info"][key])

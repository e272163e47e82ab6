"""Gathers what a run measures into rows of metrics."""

import json
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from reverie.core.errors import ReverieError
from reverie.core.protocols import State
from reverie.core.status import COUNTERS, Status
from reverie.flows.episodes import Episode

RECENT_EPISODES = 20
CLOCK_COLUMNS = ("seconds", "env_seconds")
"""Those in which two runs with one seed differ."""
Row = dict[str, float]


class Recorder:
    """A row holds the counters, and the mean of each value logged since the row before."""

    def __init__(self, window: int = RECENT_EPISODES) -> None:
        self.rows: list[Row] = []
        self.recent: deque[Episode] = deque(maxlen=window)
        self._sums: dict[str, float] = {}
        self._counts: dict[str, int] = {}

    def log(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise ReverieError(f"A metric's name must be text, not {name!r}.")
        if name in COUNTERS:
            raise ReverieError(f"'{name}' is one of the run's own counters. Log under another name.")
        try:
            number = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            raise ReverieError(f"The metric '{name}' must be one number, not {value!r}.") from None
        self._sums[name] = self._sums.get(name, 0.0) + number
        self._counts[name] = self._counts.get(name, 0) + 1

    def log_all(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            self.log(name, value)

    def log_episodes(self, episodes: list[Episode]) -> None:
        self.recent.extend(episodes)
        for episode in episodes:
            self.log("return", episode.total)
            self.log("length", episode.length)
            if episode.cost is not None and not math.isnan(episode.cost):
                self.log("cost", episode.cost)
            for key, value in episode.info.items():
                if not math.isnan(value):
                    self.log(f"info/{key}", value)

    @property
    def recent_return(self) -> float | None:
        """The mean over the `window` of last training episodes, or over all while there are fewer."""
        return sum(episode.total for episode in self.recent) / len(self.recent) if self.recent else None

    @property
    def has_unwritten_values(self) -> bool:
        return bool(self._sums)

    def close_row(self, status: Status, means: Mapping[str, Any] | None = None) -> Row:
        """End a row. At the same step as the last one, it adds to that row instead.

        `means` were taken elsewhere, and stand in place of those of the same names.
        """
        row = status.state_dict() | {name: total / self._counts[name] for name, total in self._sums.items()}
        row |= means or {}
        row["seconds"] = round(row["seconds"], 3)
        if self.rows and self.rows[-1]["steps"] == status.steps:
            row = self.rows.pop() | row
        self.rows.append(row)
        self._sums = {}
        self._counts = {}
        return row

    def state_dict(self) -> State:
        return {
            # As bytes, which a checkpoint keeps outside its size-limited header.
            "rows": json.dumps(self.rows).encode(),
            "recent": [
                {name: value for name, value in vars(episode).items() if value is not None}
                for episode in self.recent
            ],
            "sums": self._sums,
            "counts": self._counts,
        }

    def load_state_dict(self, state: State) -> None:
        self.rows = json.loads(state["rows"])
        self.recent.clear()
        self.recent.extend(Episode(**episode) for episode in state["recent"])
        self._sums = dict(state["sums"])
        self._counts = dict(state["counts"])

"""Means of metrics, summed in a tensor, so that a loop need not come back to Python to log them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reverie.compile.control import is_recording, lasting, needs_python, on_host, when
from reverie.core.devices import widest_float
from reverie.core.errors import NonFiniteError
from reverie.core.protocols import State
from reverie.core.records import Metrics
from reverie.core.status import Status

TABLE_ROWS = 32


class Occasional(NamedTuple):
    """In a recording: a metric that has a value only at times."""

    value: Tensor
    is_given: Tensor


def metrics_when(condition: Tensor, measure: Callable[[], Metrics]) -> Any:
    """What `measure` gives if the condition holds, and otherwise no metrics."""
    metrics = when(condition, measure) or {}
    if not is_recording():
        return metrics
    return {name: Occasional(torch.as_tensor(value), condition) for name, value in metrics.items()}


def check_finite(metrics: Metrics, status: Status) -> Metrics:
    """Stop the run on a loss that is not finite, before the agent acts on broken weights."""
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise NonFiniteError(
                f"The metric '{name}' became {float(value)} in an update at step {status.steps:,}. "
                "Lower lr, or look for very large observations or rewards."
            )
    return metrics


class MetricSums:
    """An agent need not report every metric in every update: a delayed actor has no loss in between."""

    def __init__(self, device: torch.device) -> None:
        self._tables = [torch.zeros(TABLE_ROWS, 2, dtype=widest_float(device), device=device)]
        self._cells: dict[str, tuple[Tensor, ...]] = {}
        """Each metric's total and count, as views of a table. Recordings hold them, so they never move."""

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            total, count = self._cells.get(name) or self._new_cells(name)
            if isinstance(value, Occasional):
                total += torch.where(value.is_given, value.value, 0.0)
                count += value.is_given
            else:
                total += value.detach().reshape(()) if isinstance(value, Tensor) else float(value)
                count += 1

    def clear(self) -> None:
        for table in self._tables:
            table.zero_()

    def finite_means(self, status: Status) -> Metrics:
        if not is_recording():
            return check_finite(self.means(), status)
        is_finite = torch.cat(self._tables).isfinite().all()
        when(~is_finite, lambda: on_host(lambda: check_finite(self.means(), status)))
        return self.means()

    def means(self) -> Any:
        if is_recording():
            return {
                name: Occasional(total / count, count > 0) for name, (total, count) in self._cells.items()
            }
        return {name: total / count for name, (total, count) in self.state_dict().items()}

    def take_means(self) -> Metrics:
        means = self.means()
        self.clear()
        return means

    def _new_cells(self, name: str) -> tuple[Tensor, ...]:
        table, row = divmod(len(self._cells), TABLE_ROWS)
        if table == len(self._tables):
            needs_python(f"it reports over {TABLE_ROWS} metrics")
            self._tables.append(torch.zeros_like(self._tables[0]))
        with lasting():
            self._cells[name] = self._tables[table][row].unbind()
        return self._cells[name]

    def state_dict(self) -> State:
        rows = [row for table in self._tables for row in table.tolist()]
        return {name: row for name, row in zip(self._cells, rows, strict=False) if row[1]}

    def load_state_dict(self, state: State) -> None:
        self.clear()
        for name, row in state.items():
            for cell, value in zip(self._cells.get(name) or self._new_cells(name), row, strict=True):
                cell.fill_(value)

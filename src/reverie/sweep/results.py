"""What a study says: each trial's outcome, and the settings in the order of their scores."""

import statistics
from dataclasses import dataclass
from typing import Any

from optuna.trial import FrozenTrial

from reverie.analysis.caveats import grouped
from reverie.analysis.text import number
from reverie.core.sharing import shareable
from reverie.core.terminal import printable
from reverie.experiment.config_file import storable
from reverie.monitor.writers import as_csv
from reverie.sweep.plan import Plan, Point, in_words
from reverie.sweep.space import label
from reverie.sweep.study import STATES


@dataclass(frozen=True, kw_only=True)
class Result:
    index: int
    state: str
    score: float | None
    """Of a pruned trial: its last evaluation."""
    point: Point
    values: dict[str, Any]
    """For reports, so without secrets."""
    seeds: list[int]
    error: str | None

    @classmethod
    def of(cls, plan: Plan, trial: FrozenTrial) -> "Result":
        index = trial.user_attrs["index"]
        return cls(
            index=index,
            state=STATES.get(trial.state, "unfinished"),
            score=trial.value,
            point=trial.params,
            values=shareable(plan.values(trial.params)),
            seeds=plan.seeds_of(index),
            error=trial.user_attrs.get("error"),
        )

    def as_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("index", "state", "score", "seeds", "error")}
        return plain | {"settings": storable(self.values)}

    def __str__(self) -> str:
        seed = f"seed={self.seeds[0]}" if len(self.seeds) == 1 else ""
        setting = f"{in_words(self.values)} {seed}".strip()
        if self.state == "failed":
            return f"trial {self.index} ({setting}): failed. {printable(self.error or '')}"
        score = "" if self.score is None else f", return {number(self.score)}"
        return f"trial {self.index} ({setting}): {self.state}{score}"


@dataclass(frozen=True)
class Setting:
    """One that has finished on every seed."""

    first: Result
    score: float


def ranked(plan: Plan, results: list[Result]) -> list[Setting]:
    """The best first. Of equals, the one that was tried first."""
    finished = [each for each in results if each.state == "finished"]
    settings = [
        Setting(own[0], statistics.fmean(each.score for each in own))
        for own in grouped(finished, lambda each: tuple(sorted(each.point.items()))).values()
        if {seed for each in own for seed in each.seeds} == set(plan.seeds)
    ]
    return sorted(settings, key=lambda setting: -setting.score)


def for_spreadsheet(plan: Plan, results: list[Result]) -> str:
    rows: list[list[Any]] = [["trial", "state", "score", "seeds", *plan.axes, "error"]]
    for each in results:
        cells = [_cell(each.values[name]) if name in each.values else None for name in plan.axes]
        rows.append([each.index, each.state, each.score, " ".join(map(str, each.seeds)), *cells, each.error])
    return as_csv(rows)


def _cell(value: Any) -> Any:
    return value if type(value) in (int, float) else label(value)

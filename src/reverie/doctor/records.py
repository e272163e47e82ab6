"""A run's settings, summary and metrics as plain values. Nothing that they name is imported."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from reverie.analysis.sweeps import holds_sweep
from reverie.core.errors import ReverieError
from reverie.core.sharing import shareable
from reverie.core.space_format import describe_actions, rebuild
from reverie.core.tables import Dialect, EmptyTableError, read_table
from reverie.doctor.verdicts import NotChecked
from reverie.experiment import tensor_file
from reverie.experiment.config_file import flatten
from reverie.experiment.folder import RunFolder
from reverie.experiment.stored_names import given_as_objects

FEWEST_ROWS = 4
COLUMNS = (
    *("episodes", "updates", "seconds", "env_seconds", "wait_seconds"),
    *("return", "length", "eval_return", "bonus", "reward_min", "reward_max", "reward_scale"),
    *("entropy", "temperature", "kl", "q", "value_loss", "input_size", "action_saturation"),
    *("imagined_return", "real_return", "model_held_out_error"),
)
OF_ALL_ROLES = ("episodes", "updates", "seconds", "env_seconds", "wait_seconds", "length", "eval_return")
NON_FINITE = ("nan", "inf", "-inf")
FEWEST_STEPS = 1000
MOST_STEPS_OF_PATIENCE = 100_000
Row = dict[str, float]


@dataclass(frozen=True)
class Series:
    """The filled cells of one column."""

    steps: list[int]
    values: list[float]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Series":
        return Series(self.steps[rows], self.values[rows])

    @property
    def recent(self) -> "Series":
        """Its last third."""
        return self[-math.ceil(len(self) / 3) :]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def span(self) -> str:
        first, last = self.steps[0], self.steps[-1]
        return f"at step {last:,}" if first == last else f"from step {first:,} to {last:,}"


class Records:
    def __init__(self, run: Any, role: str | None = None) -> None:
        """With separate policies, those of one `role`."""
        self.role = role
        self.folder = RunFolder(getattr(run, "path", run))
        if holds_sweep(self.folder.path):
            raise ReverieError(
                f"{self.folder.path} is a sweep. Name a run in it, such as trials/0000/seed-0."
            )
        stored = self.folder.read_config()
        # Findings are pasted into bug reports, and sent to a language model.
        self.settings = flatten(shareable(stored))
        self.objects = given_as_objects(stored)
        self.summary = shareable(self.folder.read_summary(), stored)
        roles = self.summary.get("roles")
        self.roles = list(roles) if isinstance(roles, dict) else []
        if role is not None and isinstance(roles, dict) and isinstance(roles[role], dict):
            self.summary |= roles[role]
        self.status = str(self.summary.get("status", "unknown"))
        self.rows: list[Row] = []
        self.non_finite: list[tuple[int, str, str]] = []
        """The step, column and text of each such cell. The rows leave them out."""
        self.metrics = self.folder.path / "metrics.csv"
        if self.metrics.exists():
            with suppress(EmptyTableError):
                self._read_rows()

    @property
    def steps(self) -> int:
        """As far as the metrics go."""
        return int(self.rows[-1]["steps"]) if self.rows else 0

    @property
    def learner(self) -> str:
        """The name of the agent that takes the updates."""
        return str(self.settings.get("learner.name", self.settings["agent"]))

    def name_of(self, option: str) -> str | None:
        """How this run spells an option, if it has it: a run stores every option that it has."""
        for name in (f"learner.{option}", option):
            if name in self.settings or f"{name}.name" in self.settings:
                return name
        return None

    def has(self, option: str) -> bool:
        return self.name_of(option) is not None

    def setting(self, option: str) -> Any:
        """An option's value, or a part's name. None if it is off, or this run has no such option."""
        name = self.name_of(option) or option
        value = self.settings.get(name, self.settings.get(f"{name}.name"))
        return None if value == "none" else value

    def number(self, option: str) -> float | None:
        return as_number(self.setting(option))

    def series(self, column: str) -> Series:
        filled = [row for row in self.rows if column in row]
        return Series([int(row["steps"]) for row in filled], [row[column] for row in filled])

    def needed(self, column: str, fewest: int = 1) -> Series:
        """A column that a check cannot do without."""
        series = self.series(column)
        if not self.rows:
            lack = "has no rows yet" if self.metrics.exists() else "is missing"
            raise NotChecked(f"metrics.csv {lack}.")
        if not series:
            raise NotChecked(f"metrics.csv has no {column}: the run is too short, or older than that column.")
        if len(series) < fewest:
            raise NotChecked(f"It takes {fewest} rows with {column}, and the run has {len(series)}.")
        return series

    def check_long_enough(self) -> None:
        """What is a fault later on is normal while an agent has hardly begun."""
        budget = self.number("steps") or 0
        needed = max(FEWEST_STEPS, min(math.ceil(budget / 4), MOST_STEPS_OF_PATIENCE))
        if self.steps < needed:
            raise NotChecked(f"It takes {needed:,} steps to tell, and the metrics hold {self.steps:,}.")
        if not budget and self.steps < MOST_STEPS_OF_PATIENCE:
            wait = (self.number("seconds") or 0) / 4
            spent = max(self.series("seconds").values, default=0)
            if spent < wait:
                raise NotChecked(f"It takes {wait:,.0f} seconds to tell, and the metrics hold {spent:,.0f}.")

    def actions(self) -> tuple[float, int]:
        """The logarithm of the number of choices in an action, and its continuous dimensions."""
        described = self.summary
        if "action_numbers" not in described:
            described = self._actions_of_policy()
        log_choices = as_number(described.get("action_log_choices"))
        numbers = as_number(described.get("action_numbers"))
        if log_choices is None or numbers is None:
            raise NotChecked("Neither summary.json nor a saved policy says what the actions are.")
        return log_choices, int(numbers)

    def _actions_of_policy(self) -> dict[str, Any]:
        try:
            spec = tensor_file.load(self.folder.policy, "policy")["spec"]
        except tensor_file.DamagedFileError:
            return {}
        return describe_actions(rebuild(spec["action_space"]))

    @property
    def is_offline(self) -> bool:
        return self.learner == "bc" or self.setting("flow") == "offline"

    def _read_rows(self) -> None:
        prefix = "" if self.role is None else f"{self.role}/"
        columns = {name: [name if name in OF_ALL_ROLES else prefix + name] for name in COLUMNS}
        table = read_table(self.metrics, {"steps": ["steps"]}, columns, Dialect())
        if self.status == "running" and not self.metrics.read_bytes().endswith(b"\n"):
            # A kill may have cut the last number short.
            table.rows.popitem()
        rows: dict[int, Row] = {line: {"steps": table.count(line, "steps")} for line in table.rows}
        for line, cells in table.rows.items():
            for name in [name for name, cell in cells.items() if cell.lower() in NON_FINITE]:
                self.non_finite.append((int(rows[line]["steps"]), name, cells.pop(name)))
        for (line, name), value in table.numbers(COLUMNS).items():
            rows[line][name] = value
        self.rows = sorted(rows.values(), key=lambda row: row["steps"])


def as_number(value: Any) -> float | None:
    """A stored value, if it is a finite number."""
    return float(value) if type(value) in (int, float) and math.isfinite(value) else None

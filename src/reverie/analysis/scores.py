"""Scores from run folders and from tables, in one form."""

import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reverie.analysis.sweeps import holds_sweep, runs_of_sweep
from reverie.core.errors import ReverieError, unknown
from reverie.core.files import user_path
from reverie.core.sharing import is_hidden, shareable
from reverie.core.tables import CsvTable, Dialect, read_table
from reverie.experiment.config_file import flatten
from reverie.experiment.folder import RunFolder
from reverie.flows.evaluation import Evaluation

REQUIRED = {
    "agent": ("agent", "algorithm", "algo", "method"),
    "env": ("env", "environment", "task", "game"),
    "seed": ("seed", "run"),
    "score": ("score", "return"),
}
OPTIONAL = {"steps": ("steps", "step", "timesteps"), "return_of": ("return_of",)}
SUMMARIES = {"mean", "average", "avg", "median", "iqm", "std", "stdev", "total", "sum"}
OF_A_TASK = ("env_kwargs", "max_episode_steps")
BUDGET_TOLERANCE = 1.05
DEEPEST_RUN = 4
MOST_SETTINGS_OF_A_SWEEP = 30


@dataclass(kw_only=True)
class Score:
    """One seed of one agent on one task."""

    agent: str
    env: str
    seed: str
    score: float | None
    origin: str
    steps: int | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)
    """Steps and returns, up to the final score."""
    from_training: bool = False
    """Whether the curve's earlier points are returns of training episodes, and not evaluations."""
    status: str = "finished"
    source: str | None = None
    """Of a run: the kind of episode that its score comes from."""
    cost: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """The settings that were hidden, until they have been told apart."""


def read_scores(sources: list[Any], by: Sequence[str], dialect: Dialect, warnings: list[str]) -> list[Score]:
    """`warnings` gains a line for what is left out of a sweep."""
    scores: list[Score] = []
    folders: dict[Path, None] = {}
    for source in sources:
        if isinstance(source, Evaluation):
            scores.append(_from_evaluation(source))
            continue
        path = user_path(getattr(source, "path", source))
        if path.is_file():
            scores += _from_table(path, by, dialect)
        elif not path.is_dir():
            raise ReverieError(f"There is no run folder or table at {path}.")
        elif found := list(_run_folders(path, DEEPEST_RUN)):
            folders |= dict.fromkeys(each.resolve() for each in found)
        else:
            raise ReverieError(f"{path} is not a run folder, and holds none.")
    for path in folders:
        if holds_sweep(path):
            scores += _from_sweep(path, warnings)
        else:
            scores.append(_from_run(RunFolder(path)))
    _tell_secrets_apart(scores)
    known = {name for score in scores for name in score.settings}
    for name in by:
        if not known & {name, f"{name}.name"}:
            raise unknown(
                "option or column to compare by:", name, {each.removesuffix(".name") for each in known}
            )
    for score in scores:
        values = {name: score.settings.get(name, score.settings.get(f"{name}.name", "")) for name in by}
        score.agent += "".join(f" {name}={value}" for name, value in values.items() if value != "")
    return scores


def _tell_secrets_apart(scores: list[Score]) -> None:
    """What passes for a secret may choose the task, as `token="BTC"` does. So each value gets a number."""
    for name in {name for score in scores for name in score.secrets}:
        holders = [score for score in scores if name in score.secrets]
        values = list(dict.fromkeys(score.secrets[name] for score in holders))
        for score in holders:
            number = 1 + values.index(score.secrets.pop(name))
            if len(values) > 1:
                score.settings[name] = f"{score.settings[name]} ({number})"


def _run_folders(path: Path, depth: int) -> Iterator[Path]:
    if RunFolder(path).holds_run or holds_sweep(path):
        yield path
    elif depth:
        for child in sorted(path.glob("[!.]*/")):
            yield from _run_folders(child, depth - 1)


def _from_sweep(path: Path, warnings: list[str]) -> list[Score]:
    """Each setting is an agent. One that a search drew twice counts once, as its runs are the same."""
    runs = list(runs_of_sweep(path))
    finished = [(run, words) for run, words in runs if run.read_summary().get("status") == "finished"]
    if not finished:
        raise ReverieError(f"The sweep in {path} has no finished run yet.")
    if left_out := len(runs) - len(finished):
        warnings.append(f"Pruned, failed or unfinished runs of {path} are left out: {left_out:,}.")
    settings: dict[str, dict[tuple[str, str], Score]] = defaultdict(dict)
    for run, words in finished:
        score = _from_run(run)
        score.agent += words
        settings[score.agent].setdefault((score.env, score.seed), score)
    ranked = sorted(settings.values(), key=lambda own: -statistics.fmean(s.score or 0 for s in own.values()))
    if len(ranked) > MOST_SETTINGS_OF_A_SWEEP:
        warnings.append(
            f"Of the {len(ranked):,} settings in {path}, "
            f"only the {MOST_SETTINGS_OF_A_SWEEP} with the highest mean scores are compared."
        )
    return [score for own in ranked[:MOST_SETTINGS_OF_A_SWEEP] for score in own.values()]


def _from_evaluation(score: Evaluation) -> Score:
    """As a run of its seed, with no curve."""
    if not score.task:
        raise ReverieError("compare takes the results of reverie.evaluate, which know their env.")
    agent, task = str(score.name), score.task
    return Score(
        agent=agent,
        env=task["env"],
        seed=str(task["seed"]),
        score=score.mean,
        origin=f"the evaluation of {agent} with seed {task['seed']}",
        settings=flatten({"agent": agent, "eval_env": "none"} | {name: task[name] for name in OF_A_TASK}),
    )


def _from_run(folder: RunFolder) -> Score:
    stored = folder.read_config()
    settings = flatten(shareable(stored))
    summary = folder.read_summary()
    evaluations, training = _curves(folder.path / "metrics.csv")
    curve = evaluations or training
    final = summary.get("eval_return")
    status = summary.get("status", "running")
    if final is not None:
        curve = [*(point for point in curve if point[0] < summary["steps"]), (summary["steps"], final)]
    return Score(
        agent=str(settings["agent"]),
        env=str(settings["env"]),
        seed=str(settings.get("seed")),
        score=curve[-1][1] if curve else None,
        origin=str(folder.path),
        steps=curve[-1][0] if curve else None,
        curve=curve,
        from_training=not evaluations,
        status="unscored" if status == "finished" and final is None else status,
        settings=settings,
        secrets={name: repr(value) for name, value in flatten(stored).items() if is_hidden(settings[name])},
        source=summary.get("eval_source"),
        cost=summary.get("eval_cost"),
    )


def _curves(path: Path) -> list[list[tuple[int, float]]]:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        names = ("eval_return", "return")
        return [[(int(row["steps"]), float(row[name])) for row in rows if row.get(name)] for name in names]
    except FileNotFoundError:
        return [[], []]
    except (OSError, ValueError, KeyError, csv.Error) as error:
        raise ReverieError(f"{path} is damaged, or was saved by another program: {error!r}.") from error


def _from_table(path: Path, by: Sequence[str], dialect: Dialect) -> list[Score]:
    """With a column of steps, several rows of one seed are its curve."""
    table = read_table(path, REQUIRED, OPTIONAL | {name: _spellings(name) for name in by}, dialect)
    _refuse_summaries(table)
    numbers = table.numbers(["score"])
    lines: dict[tuple[str, ...], dict[int | None, int]] = defaultdict(dict)
    for line, row in table.rows.items():
        key = (row["agent"], row["env"], _seed(row["seed"]), *(row.get(name, "") for name in by))
        steps = table.count(line, "steps") if row.get("steps") else None
        earlier = lines[key]
        if earlier and (steps in earlier or steps is None or None in earlier):
            first = earlier.get(steps) or next(iter(earlier.values()))
            raise table.fault(line, f"seed {key[2]} of {key[0]} on {key[1]} has a score on line {first} too")
        earlier[steps] = line
    return [_from_rows(table, numbers, own, by) for own in lines.values()]


def _spellings(name: str) -> tuple[str, ...]:
    return name.casefold(), name.casefold().replace("_", "-")


def _refuse_summaries(table: CsvTable) -> None:
    seeds = [_seed(row["seed"]) for row in table.rows.values()]
    are_numbers = 2 * sum(map(str.isdecimal, seeds)) >= len(seeds)
    fix = "Take out the summary rows"
    for (line, row), seed in zip(table.rows.items(), seeds, strict=True):
        if seed.casefold() in SUMMARIES or (are_numbers and not re.search(r"\d", seed)):
            raise table.fault(line, f"'{seed}' does not look like a seed. {fix}")
        if row["env"].casefold() in SUMMARIES:
            raise table.fault(line, f"'{row['env']}' does not look like a task. {fix}")


def _from_rows(
    table: CsvTable, numbers: dict[tuple[int, str], float], lines: dict[Any, int], by: Sequence[str]
) -> Score:
    steps = max(lines)
    row = table.rows[lines[steps]]
    if len(lines) > 1 and steps <= BUDGET_TOLERANCE * min(lines):
        raise table.fault(
            lines[steps],
            f"seed {row['seed']} of {row['agent']} on {row['env']} has a score at nearly the same step "
            f"on line {lines[min(lines)]} too. Leave one out, or keep them apart with --by COLUMN",
        )
    return Score(
        agent=row["agent"],
        env=row["env"],
        seed=_seed(row["seed"]),
        score=numbers[lines[steps], "score"],
        origin=f"{table.path}, line {lines[steps]}",
        steps=steps,
        curve=[] if steps is None else [(each, numbers[lines[each], "score"]) for each in sorted(lines)],
        from_training=any(table.rows[line].get("return_of") == "training" for line in lines.values()),
        settings={name: row[name] for name in by if name in row},
    )


def _seed(text: str) -> str:
    """1, 01 and 1.0 are one seed."""
    whole = re.fullmatch(r"0*(\d+)([.,]0{1,2})?", text)
    return whole[1] if whole else text

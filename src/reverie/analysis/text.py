"""A comparison as tables: for a terminal, for LaTeX and for a spreadsheet."""

import statistics

from reverie.analysis.comparison import Comparison
from reverie.analysis.statistics import Estimate
from reverie.core.terminal import printable
from reverie.monitor.writers import as_csv

TITLES = {"mean": "Mean", "median": "Median", "iqm": "IQM", "optimality_gap": "Optimality gap"}
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
LATEX_MARK = "% Written by reverie compare"
Rows = list[list[str]]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def interval(estimate: Estimate) -> str:
    return f"{number(estimate.value)} [{number(estimate.low)}, {number(estimate.high)}]"


def caption(comparison: Comparison) -> str:
    config = comparison.config
    tasks = (
        printable(comparison.tasks[0]) if len(comparison.tasks) == 1 else f"{len(comparison.tasks):,} tasks"
    )
    budget = "" if config.at_steps is None else f" at {config.at_steps:,} steps"
    intervals = f"{100 * config.confidence:g}% intervals"
    return f"Scores on {tasks}{budget}, with {intervals}. Normalised by: {config.normalize}."


def aggregate_rows(comparison: Comparison) -> Rows:
    rows = [["Agent", "Runs", *TITLES.values()]]
    for name, metrics in comparison.agents.items():
        runs = sum(len(comparison.per_task[name][env]) for env in comparison.tasks)
        rows.append([printable(name), f"{runs:,}", *(interval(metrics[metric]) for metric in TITLES)])
    return rows


def improvement_rows(comparison: Comparison) -> Rows:
    pairs = comparison.improvement.items()
    return [
        ["Agent", "Over", "Probability of improvement"],
        *([*map(printable, pair), interval(each)] for pair, each in pairs),
    ]


def task_rows(comparison: Comparison, plus_minus: str = "±") -> Rows:
    """Each cell is the mean and the sample standard deviation of the raw scores."""
    rows = [["Task", *map(printable, comparison.per_task)]]
    for env in _all_tasks(comparison):
        cells = []
        for tasks in comparison.per_task.values():
            scores = tasks.get(env, [])
            spread = f" {plus_minus} {number(statistics.stdev(scores))}" if len(scores) > 1 else ""
            cells.append(number(statistics.fmean(scores)) + spread if scores else "missing")
        rows.append([printable(env), *cells])
    return rows


def for_terminal(comparison: Comparison) -> str:
    tables = [aggregate_rows(comparison), improvement_rows(comparison)]
    return "\n\n".join([caption(comparison), *(aligned(rows) for rows in tables if len(rows) > 1)])


def aligned(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def for_latex(comparison: Comparison) -> str:
    header, *rows = task_rows(comparison, r"\pm")
    lines = [" & ".join(map(_escaped, header)) + r" \\", r"\hline"]
    for env, *cells in rows:
        numbers = ["--" if cell == "missing" else f"${cell.replace(',', '{,}')}$" for cell in cells]
        # In braces, or a name that starts with [ or * would belong to the line break before it.
        lines.append(" & ".join([f"{{{_escaped(env)}}}", *numbers]) + r" \\")
    return "\n".join(
        [LATEX_MARK, rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", *lines, r"\end{tabular}", ""]
    )


def for_spreadsheet(comparison: Comparison) -> str:
    rows: list[list[object]] = [["env", "agent", "runs", "mean", "deviation"]]
    for env in _all_tasks(comparison):
        for name, tasks in comparison.per_task.items():
            scores = tasks.get(env, [])
            mean = statistics.fmean(scores) if scores else None
            rows.append([env, name, len(scores), mean, statistics.stdev(scores) if len(scores) > 1 else None])
    return as_csv(rows)


def _all_tasks(comparison: Comparison) -> list[str]:
    return sorted({env for tasks in comparison.per_task.values() for env in tasks})


def _escaped(name: str) -> str:
    return name.translate(str.maketrans(LATEX))

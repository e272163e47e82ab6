"""`compare`, and the files that it writes."""

import base64
import re
from html import escape
from pathlib import Path
from typing import Any

from reverie.analysis import text
from reverie.analysis.comparison import CompareConfig, Comparison, compare_sources
from reverie.core import notebook
from reverie.core.coercion import coerce
from reverie.core.errors import ReverieError
from reverie.core.files import check_replaceable, replacing, user_path, writing

FILES = {".html": "report.html", ".csv": "tasks.csv", ".tex": "tasks.tex"}
# So many bytes are the same in every file of that kind that is written here.
SAME_START = {".html": 250, ".csv": 32, ".tex": len(text.LATEX_MARK), ".png": 8}
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Comparison of agents</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f24; background: white; max-width: 72rem;
       margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 2.5rem 0 0.3rem; }
img { max-width: 100%; max-height: 100%; display: block; margin-top: 1rem; }
img:not(.aggregates) { width: 46rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0.8rem; border-bottom: 1px solid #d8dee4; text-align: left; white-space: nowrap; }
.warnings { background: #fff6dd; border-left: 4px solid #d4a000; padding: 0.7rem 1rem 0.7rem 2rem;
            overflow-wrap: anywhere; }
</style>
<h1>Comparison of agents</h1>"""
SECTIONS = {
    "aggregates": (
        "Aggregates",
        "The interquartile mean (IQM) drops the best and the worst quarter of all runs. "
        "The optimality gap is how far scores fall short of 1, so lower is better.",
    ),
    "profiles": (
        "Performance profiles",
        "A curve that lies above another everywhere is better at every level.",
    ),
    "improvement": (
        "Probability of improvement",
        "How often a run of one agent beats a run of the other on a random task. "
        "An interval that holds 0.5 shows no difference.",
    ),
    "curves": ("Sample efficiency", "The IQM as training goes on, over the steps that all runs cover."),
}


def compare(sources: Any, *, out: str | Path | None = None, **options: Any) -> Comparison:
    """Compare the agents in run folders, folders of runs, score tables and results of `evaluate`.

    Takes `normalize`, `by`, `at_steps`, `decimal`, `encoding` and `confidence`.
    `out` is a folder for the report, the figures and the tables; or one .html, .csv or .tex file.
    """
    config = CompareConfig(**options)
    path = None if out is None else user_path(coerce("out", str, out))
    if path is not None and path.suffix.lower() not in FILES and _looks_like_a_file(path):
        raise ReverieError(
            f"out is a folder, or ends in .html, .csv or .tex, unlike {path.name}. --json prints JSON."
        )
    comparison = compare_sources(sources, config)
    if path is not None:
        _write(comparison, path)
    return comparison


def _write(comparison: Comparison, out: Path) -> None:
    only = FILES.get(out.suffix.lower())
    files = {FILES[".csv"]: text.for_spreadsheet(comparison).encode("utf-8-sig")}
    files[FILES[".tex"]] = text.for_latex(comparison).encode()
    if only in (None, FILES[".html"]):
        # Matplotlib takes a second to import.
        from reverie.analysis.figures import draw_figures

        figures = draw_figures(comparison)
        files |= {f"{name}.png": picture for name, picture in figures.items()}
        files[FILES[".html"]] = _as_html(comparison, figures).encode()
    paths = {out / name: data for name, data in files.items()} if only is None else {out: files[only]}
    for path in paths:
        check_replaceable(path, paths[path][: SAME_START[path.suffix.lower()]])
    for path, data in paths.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(data)


def _looks_like_a_file(path: Path) -> bool:
    return not path.is_dir() and re.fullmatch(r"\.[a-zA-Z]{2,4}", path.suffix) is not None


def _as_html(comparison: Comparison, figures: dict[str, bytes]) -> str:
    """One file, which runs no script and fetches nothing."""
    parts = [HEAD, f"<p>{escape(text.caption(comparison))}</p>"]
    if comparison.warnings:
        items = "".join(f"<li>{escape(text.printable(warning))}</li>" for warning in comparison.warnings)
        parts.append(f'<ul class="warnings">{items}</ul>')
    tables = {"aggregates": text.aggregate_rows(comparison), "improvement": text.improvement_rows(comparison)}
    for name, picture in figures.items():
        title, explanation = SECTIONS[name]
        parts += [f"<h2>{title}</h2>", f"<p>{explanation}</p>"]
        if name in tables:
            parts.append(_table(tables[name]))
        source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        parts.append(f'<img class="{name}" alt="{title}" src="{source}">')
    parts += ["<h2>By task</h2>", "<p>The mean and the standard deviation of the raw scores.</p>"]
    return "\n".join([*parts, _table(text.task_rows(comparison)), "</html>", ""])


def _table(rows: text.Rows) -> str:
    return f'<div class="scroll">{notebook.table(rows)}</div>'


def for_notebook(comparison: Comparison) -> str:
    from reverie.analysis.figures import draw_figures

    tables = [text.aggregate_rows(comparison), text.improvement_rows(comparison)]
    parts = [*map(notebook.paragraph, [text.caption(comparison), *comparison.warnings])]
    parts += [notebook.table(rows) for rows in tables if len(rows) > 1]
    curves = draw_figures(comparison).get("curves")
    return "\n".join(parts) + ("" if curves is None else notebook.picture(SECTIONS["curves"][0], curves))

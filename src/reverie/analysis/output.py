"""`compare`, and the files that it writes."""

import re
from pathlib import Path
from typing import Any

from reverie.analysis import text
from reverie.analysis.comparison import CompareConfig, Comparison, compare_sources
from reverie.analysis.page import as_html
from reverie.core.coercion import coerce
from reverie.core.errors import ReverieError
from reverie.core.files import check_replaceable, replacing, user_path, writing

FILES = {".html": "report.html", ".csv": "tasks.csv", ".tex": "tasks.tex"}
# So many bytes are the same in every file of that kind that is written here.
SAME_START = {".html": 250, ".csv": 32, ".tex": len(text.LATEX_MARK), ".png": 8}


def compare(sources: Any, *, out: str | Path | None = None, **options: Any) -> Comparison:
    """Compare the agents in run folders, folders of runs and score tables.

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
        files[FILES[".html"]] = as_html(comparison, figures).encode()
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

"""Plain Markdown, which reads the same in the site, in a repository browser and in a terminal."""

from collections.abc import Iterable, Sequence

NOTICE = "<!-- `python -m manual` writes this page from the code. Edit the code instead. -->"


def page(blocks: Iterable[str]) -> str:
    return "\n\n".join([*filter(None, blocks), NOTICE]) + "\n"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [_row(header), "|---" * len(header) + "|"]
    return "\n".join([*lines, *map(_row, rows)])


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def quoted(names: Iterable[object]) -> list[str]:
    return [f"`{name}`" for name in names]


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in cells) + " |"

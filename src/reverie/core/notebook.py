"""Pieces of HTML with which results show themselves in Jupyter. Whatever is given stays text."""

import base64
import sys
from collections.abc import Iterable
from html import escape
from pathlib import Path

from reverie.core.terminal import printable

# A notebook's file holds what it shows.
LARGEST_EMBEDDED = 20 * 2**20
MEDIA = {
    ".png": '<img style="max-width: 100%" alt="{name}" src="data:image/png;base64,{data}">',
    ".gif": '<img style="max-width: 100%" alt="{name}" src="data:image/gif;base64,{data}">',
    ".mp4": '<video controls loop style="max-width: 100%" src="data:video/mp4;base64,{data}"></video>',
}


def in_notebook() -> bool:
    """A terminal's IPython has no kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def paragraph(text: str) -> str:
    return f"<p>{escape(printable(text))}</p>"


def table(rows: Iterable[Iterable[str]]) -> str:
    """The first row is its header."""
    lines = []
    for index, row in enumerate(rows):
        tag = "td" if index else "th"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return "\n".join(["<table>", *lines, "</table>"])


def picture(name: str, data: bytes, suffix: str = ".png") -> str:
    return MEDIA[suffix].format(name=escape(name), data=base64.b64encode(data).decode())


def embedded(path: Path) -> str:
    """A picture or a video. Nothing if it is not there."""
    if not path.is_file():
        return ""
    if path.stat().st_size > LARGEST_EMBEDDED:
        return paragraph(f"{path} is over 20 MiB, and is not shown here.")
    return picture(path.name, path.read_bytes(), path.suffix.lower())

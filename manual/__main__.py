"""Writes docs/api.md and docs/options.md from the code: python -m manual"""

from pathlib import Path

from manual.api_page import api_page
from manual.options_page import options_page

DOCS = Path(__file__).parent.parent / "docs"
PAGES = {"api.md": api_page, "options.md": options_page}

if __name__ == "__main__":
    for name, produce in PAGES.items():
        (DOCS / name).write_text(produce(), encoding="utf-8", newline="\n")

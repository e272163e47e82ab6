"""The manual's pages as sections."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

HERE = Path(__file__).parent
# A wheel holds docs/ beside this file. An editable install reads the repository's own.
PAGES = HERE / "pages" if (HERE / "pages").is_dir() else HERE.parents[2] / "docs"
LINK = re.compile(r"!?\[([^\[\]]*)\]\([^()\s]*\)")
MARKDOWN = MarkdownIt("commonmark").enable("table").disable("inline")


@dataclass(frozen=True)
class Block:
    """A paragraph, a list's item, a piece of code or a table's row."""

    text: str
    header: str = ""
    """For a row, the first two lines of its table."""


@dataclass(frozen=True)
class Section:
    """The text from one heading to the next, of any level."""

    page: str
    anchor: str
    headings: tuple[str, ...]
    """From the page's title down to its own."""
    blocks: tuple[Block, ...]

    @property
    def address(self) -> str:
        return f"{self.page}.md#{self.anchor}"

    @property
    def title(self) -> str:
        return " > ".join(self.headings)

    @property
    def group(self) -> str:
        """The option tables of one kind, such as the agents', repeat each other's rows, and are one group."""
        return self.headings[1] if self.page == "options" and len(self.headings) > 2 else self.address


def read_manual(folder: Path = PAGES) -> list[Section]:
    return [section for path in sorted(folder.glob("*.md")) for section in _sections_of(path)]


def read_questions() -> dict[str, list[str]]:
    """The everyday questions that sections answer, by address."""
    pages = tomllib.loads((HERE / "questions.toml").read_text(encoding="utf-8"))
    return {f"{page}.md#{anchor}": asked for page in pages for anchor, asked in pages[page].items()}


def _sections_of(path: Path) -> Iterator[Section]:
    text = path.read_text(encoding="utf-8")
    lines = text.split("\n")
    tokens = MARKDOWN.parse(text)
    starts = [place for place, token in enumerate(tokens) if token.type == "heading_open"]
    trail: dict[str, str] = {}
    anchors: list[str] = []
    for start, end in pairwise([*starts, len(tokens)]):
        level = tokens[start].tag
        heading = LINK.sub(r"\1", tokens[start + 1].content).replace("`", "")
        trail = {above: name for above, name in trail.items() if above < level} | {level: heading}
        # As GitHub makes them, which numbers a heading that comes again.
        anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
        repeats = anchors.count(anchor)
        anchors.append(anchor)
        blocks = tuple(_blocks_of(tokens[start + 1 : end], lines))
        if blocks:
            yield Section(path.stem, f"{anchor}-{repeats}" if repeats else anchor, (*trail.values(),), blocks)


def _blocks_of(tokens: list[Token], lines: list[str]) -> Iterator[Block]:
    for token in tokens:
        is_item = token.type == "list_item_open" and token.level == 1
        is_whole = token.level == 0 and not token.type.endswith("list_open") and token.type != "html_block"
        if token.map is None or not (is_item or is_whole):
            continue
        text = "\n".join(lines[token.map[0] : token.map[1]]).rstrip()
        if token.type != "fence":
            text = LINK.sub(r"\1", text)
        if token.type == "table_open":
            names, rule, *rows = text.split("\n")
            yield from (Block(row, f"{names}\n{rule}") for row in rows)
        else:
            yield Block(text)

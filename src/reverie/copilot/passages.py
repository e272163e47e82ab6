"""The best sections for a question, each cut to what matters."""

from dataclasses import dataclass
from functools import cache

from reverie.copilot.manual import read_manual, read_questions
from reverie.copilot.search import Index, Match

LONGEST_PASSAGE = 1000
GAP = "[...]"


@dataclass(frozen=True)
class Passage:
    section: str
    """Such as runs.md#resuming."""
    title: str
    text: str


def find_passages(question: str, count: int) -> list[Passage]:
    matches = _index().search(question)[:count]
    return [Passage(match.section.address, match.section.title, excerpt(match)) for match in matches]


def unknown_words(question: str) -> list[str]:
    return _index().unknown_words(question)


def excerpt(match: Match) -> str:
    """The best blocks that fit, in the page's order."""
    blocks = match.section.blocks
    kept: set[int] = set()
    for place in sorted(range(len(blocks)), key=lambda place: -match.block_scores[place]):
        if not kept or len(_as_text(match, kept | {place})) <= LONGEST_PASSAGE:
            kept.add(place)
    return _as_text(match, kept)


def _as_text(match: Match, kept: set[int]) -> str:
    paragraphs: list[str] = []
    open_table = ""
    for place, block in enumerate(match.section.blocks):
        if place not in kept:
            if paragraphs[-1:] != [GAP]:
                paragraphs.append(GAP)
        elif block.header and block.header == open_table:
            # Rows that were left out get no mark between those that stay.
            table = -2 if paragraphs[-1] == GAP else -1
            paragraphs[table] += f"\n{block.text}"
        else:
            paragraphs.append(f"{block.header}\n{block.text}".strip())
            open_table = block.header
    return "\n\n".join(paragraphs)


@cache
def _index() -> Index:
    return Index(read_manual(), read_questions())

"""Ranking the manual's sections for a question."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reverie.copilot.documents import Document
from reverie.copilot.keywords import Keywords
from reverie.copilot.manual import Section
from reverie.copilot.meanings import Meanings
from reverie.copilot.words import without_fillers, words_of

# Beside the question's own words, which weigh 1.
TERMS_WEIGHT = 0.5
PAIRS_WEIGHT = 0.2
GIST_WEIGHT = 8.0
TOPIC_WEIGHT = 6.0
LINE_WEIGHT = 3.0
OPTION_WEIGHT = 4.0
# Their many short sections would otherwise crowd out the guides, on one shared word.
HANDICAP_OF_PAGE = {"api": 1.5, "options": 1.5, "benchmarks": 1.5}
# A question with words that the manual lacks is covered only if it has enough others, and scores well.
LEAST_KNOWN_SHARE = 0.4
LEAST_SCORE = 7.5


@dataclass(frozen=True)
class Match:
    section: Section
    score: float
    block_scores: Sequence[float]


class Index:
    def __init__(self, sections: Sequence[Section], questions: Mapping[str, Sequence[str]]) -> None:
        documents = [Document.of(section, questions.get(section.address, ())) for section in sections]
        self.sections = sections
        self.keywords = Keywords(documents)
        self.meanings = Meanings(documents, self.keywords.rarity_of)

    def search(self, question: str) -> list[Match]:
        """The best first, and one of each group. Empty if the manual does not seem to cover the question."""
        words = words_of(question)
        if not without_fillers(words):
            return []
        gists, topics, lines = self.meanings.cosines(words)
        best_lines = np.array([each.max() for each in lines])
        scores = self.keywords.by_words(words)
        scores += TERMS_WEIGHT * self.keywords.by_terms(words) + PAIRS_WEIGHT * self.keywords.by_pairs(words)
        scores += GIST_WEIGHT * gists + TOPIC_WEIGHT * topics + LINE_WEIGHT * best_lines
        scores += OPTION_WEIGHT * self._by_options(question)
        scores -= [HANDICAP_OF_PAGE.get(section.page, 0) for section in self.sections]
        known_share = np.mean([self.keywords.knows(word) for word in without_fillers(words)])
        if known_share < 1 and (known_share < LEAST_KNOWN_SHARE or scores.max() < LEAST_SCORE):
            return []
        matches = [
            Match(section, float(score), each[: len(section.blocks)].tolist())
            for section, score, each in zip(self.sections, scores, lines, strict=True)
        ]
        return _one_of_each_group(matches, question)

    def _by_options(self, question: str) -> np.ndarray:
        """Whether a section of the option reference has a row for a name that the question spells out."""
        names = re.findall(r"(?<=--)[\w-]+|\b[a-z]+_\w+", question)
        rows = tuple(f"| `{name.replace('-', '_')}` |" for name in names)
        has_row = [any(block.text.startswith(rows) for block in each.blocks) for each in self.sections]
        return np.logical_and(has_row, [each.page == "options" for each in self.sections])


def _one_of_each_group(matches: list[Match], question: str) -> list[Match]:
    """The best first. A group is shown by the table that the question names, or else by its best."""
    names = re.findall(r"[\w-]+", question.lower())
    groups: dict[str, list[Match]] = {}
    for match in sorted(matches, key=lambda match: -match.score):
        groups.setdefault(match.section.group, []).append(match)
    return [max(group, key=lambda match: match.section.anchor in names) for group in groups.values()]

"""Ranking the manual's sections for a question."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reverie.copilot.documents import Document, Words
from reverie.copilot.keywords import Keywords
from reverie.copilot.manual import Section
from reverie.copilot.meanings import Meanings
from reverie.copilot.words import as_phrase, terms_for, without_fillers, words_of

# Beside the question's own words, which weigh 1.
TERMS_WEIGHT = 0.5
PAIRS_WEIGHT = 0.2
GIST_WEIGHT = 8.0
TOPIC_WEIGHT = 6.0
LINE_WEIGHT = 3.0
OPTION_WEIGHT = 6.0
# Their many short sections would otherwise crowd out the guides, on one shared word.
HANDICAP_OF_PAGE = {"api": 1.5, "options": 1.5, "benchmarks": 1.5}
# A question with words that the manual lacks is covered only if they are not most of it, and it scores well.
MOST_UNKNOWN = 0.6
LEAST_SCORE = 8.5
# From this fraction on, the user is told which they are.
NOTABLY_UNKNOWN = 0.25
# Its bold terms are features that Reverie lacks. Other sections would offer something that sounds alike.
MISSING_FEATURES = "limits.md#what-reverie-does-not-have"
BOLD = re.compile(r"\*\*(.+?)\*\*")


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
        matches = [
            Match(section, float(score), each[: len(section.blocks)].tolist())
            for section, score, each in zip(self.sections, scores, lines, strict=True)
        ]
        unknown = len(self._unknown(words)) / len(without_fillers(words))
        if missing := self._missing_features(words):
            matches.append(missing)
        elif unknown > MOST_UNKNOWN or (unknown and scores.max() < LEAST_SCORE):
            return []
        return _one_of_each_group(matches, question)

    def unknown_words(self, question: str) -> list[str]:
        """Those that the manual lacks, if they are a notable part of the question."""
        words = words_of(question)
        unknown = self._unknown(words)
        is_notable = len(unknown) >= NOTABLY_UNKNOWN * len(without_fillers(words))
        return list(dict.fromkeys(unknown)) if is_notable else []

    def _unknown(self, words: Words) -> Words:
        return [
            word for word in without_fillers(words) if not (self.keywords.knows(word) or terms_for([word]))
        ]

    def _missing_features(self, words: Words) -> Match | None:
        """The rows for those that the question names, with a score above all others."""
        for section in [each for each in self.sections if each.address == MISSING_FEATURES]:
            rows = tuple(
                block
                for block in section.blocks
                if any(as_phrase(words_of(term)) in as_phrase(words) for term in BOLD.findall(block.text))
            )
            if rows:
                return Match(replace(section, blocks=rows), math.inf, [1.0] * len(rows))
        return None

    def _by_options(self, question: str) -> np.ndarray:
        """Whether a section of the option reference has a row for a name that the question spells out.

        A plain word, such as tau, counts only for a table that the question names.
        """
        names = re.findall(r"(?<=--)[\w-]+|\b[a-z]+_\w+", question)
        words = re.findall(r"[\w-]+", question.lower())
        has_row = [_has_row(each, names + words if each.anchor in words else names) for each in self.sections]
        return np.logical_and(has_row, [each.page == "options" for each in self.sections])


def _has_row(section: Section, options: list[str]) -> bool:
    rows = tuple(f"| `{option.replace('-', '_')}` |" for option in options)
    return any(block.text.startswith(rows) for block in section.blocks)


def _one_of_each_group(matches: list[Match], question: str) -> list[Match]:
    """The best first. A group is shown by the table that the question names, or else by its best."""
    names = re.findall(r"[\w-]+", question.lower())
    groups: dict[str, list[Match]] = {}
    for match in sorted(matches, key=lambda match: -match.score):
        groups.setdefault(match.section.group, []).append(match)
    return [max(group, key=lambda match: match.section.anchor in names) for group in groups.values()]

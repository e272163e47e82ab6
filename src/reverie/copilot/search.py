"""Ranking the manual's sections for a question, by shared words and by meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reverie.copilot.manual import Section
from reverie.copilot.vectors import unit, word_vectors
from reverie.copilot.words import stem, terms_for, words_of

# BM25's k1 and b.
SATURATION = 2.0
LENGTH_EFFECT = 0.4
# A word also matches those whose cosine with it is above this, and the more so the closer they are.
LEAST_LIKENESS = 0.35
# Beside the question's own words, which weigh 1.
TERMS_WEIGHT = 0.8
SECTION_WEIGHT = 10.0
LINE_WEIGHT = 6.0
# Added to the sections of pages that few questions are meant for. The many short ones of a reference would
# otherwise crowd out the guides on one shared word.
BIAS_OF_PAGE = {"api": -1.0, "options": -1.0, "benchmarks": -1.0}
PAGE_WEIGHT = 0.0
LEAST_SCORE = 0.0


@dataclass(frozen=True)
class Match:
    section: Section
    score: float
    block_scores: Sequence[float]


class Index:
    """BM25 is written out, since a question's word draws on the rows of all the words that are like it."""

    def __init__(self, sections: Sequence[Section], questions: Mapping[str, Sequence[str]]) -> None:
        self.sections = sections
        asked = [questions.get(section.address, ()) for section in sections]
        titles = [words_of(section.title) for section in sections]
        headings = [words_of(section.headings[-1]) for section in sections]
        blocks = [[words_of(block.text) for block in section.blocks] for section in sections]
        examples = [[words_of(question) for question in each] for each in asked]
        documents = [
            title + 2 * heading + _joined(own) + 2 * _joined(said) + terms_for(" ".join(each))
            for title, heading, own, said, each in zip(titles, headings, blocks, examples, asked, strict=True)
        ]

        self.words = {word: row for row, word in enumerate(sorted(set(_joined(documents))))}
        self.stems = {each: row for row, each in enumerate(sorted(set(map(stem, self.words))))}
        self.stem_rows = np.array([self.stems[stem(word)] for word in self.words])
        self.rarity, self.presence = self._count(documents)
        vectors = word_vectors(list(self.words))
        self.directions = unit(vectors)
        self.weighted = vectors * np.sqrt(self.rarity[self.stem_rows, None])

        # A line is a block of the section or, after those, one of its questions.
        self.line_meanings = [
            unit(np.stack([self._sum(heading + line) for line in own + said]))
            for heading, own, said in zip(headings, blocks, examples, strict=True)
        ]
        self.section_meanings = np.stack(
            [
                unit(unit(self._sum(title + _joined(own))) + unit(self._sum(title + _joined(said))))
                for title, own, said in zip(titles, blocks, examples, strict=True)
            ]
        )

    def search(self, question: str) -> list[Match]:
        """The best first. None if the manual does not seem to cover the question."""
        words = list(dict.fromkeys(words_of(question)))
        if not words:
            return []
        vectors = word_vectors(words)
        rarities = np.array([self._rarity_of(word) for word in words])
        meaning = unit(np.sqrt(rarities) @ vectors)
        line_scores = [lines @ meaning for lines in self.line_meanings]
        terms = set(map(stem, terms_for(question))) - set(map(stem, words))
        term_rows = sorted(self.stems[term] for term in terms if term in self.stems)

        scores = sum(map(self._word_scores, words, unit(vectors)))
        scores += TERMS_WEIGHT * self.rarity[term_rows] @ self.presence[term_rows]
        scores += SECTION_WEIGHT * self.section_meanings @ meaning
        scores += LINE_WEIGHT * np.array([lines.max() for lines in line_scores])
        scores += [BIAS_OF_PAGE.get(section.page, 0.0) for section in self.sections]
        pg = np.array([s.page for s in self.sections])
        scores += PAGE_WEIGHT * unit((pg[:, None] == pg).astype("f") @ self.section_meanings) @ meaning
        if scores.max() < LEAST_SCORE:
            return []
        matches = [
            Match(section, float(score), lines[: len(section.blocks)].tolist())
            for section, score, lines in zip(self.sections, scores, line_scores, strict=True)
        ]
        return sorted(matches, key=lambda match: -match.score)

    def _count(self, documents: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
        """BM25's two factors: one for each stem, and one for each stem in each section."""
        counts = np.zeros((len(self.stems), len(documents)), np.float32)
        for column, words in enumerate(documents):
            np.add.at(counts[:, column], self.stem_rows[[self.words[word] for word in words]], 1)
        spread = np.count_nonzero(counts, axis=1)
        rarity = np.log1p((len(documents) - spread + 0.5) / (spread + 0.5), dtype=np.float32)
        lengths = counts.sum(0) / counts.sum(0).mean()
        return rarity, counts / (counts + SATURATION * (1 - LENGTH_EFFECT + LENGTH_EFFECT * lengths))

    def _sum(self, words: list[str]) -> np.ndarray:
        return self.weighted[[self.words[word] for word in words]].sum(0)

    def _rarity_of(self, word: str) -> float:
        return float(self.rarity[self.stems[stem(word)]] if stem(word) in self.stems else self.rarity.max())

    def _word_scores(self, word: str, direction: np.ndarray) -> np.ndarray:
        """In each section, the score of the word itself or of the best stand-in for it."""
        likeness = self.directions @ direction
        likeness[self.stem_rows == self.stems.get(stem(word), -1)] = 1
        is_alike = likeness > LEAST_LIKENESS
        rows = self.stem_rows[is_alike]
        shares = np.sqrt((likeness[is_alike] - LEAST_LIKENESS) / (1 - LEAST_LIKENESS))
        weights = shares * np.minimum(self.rarity[rows], self._rarity_of(word))
        return (weights[:, None] * self.presence[rows]).max(0, initial=0)


def _joined(lists: list[list[str]]) -> list[str]:
    return [word for words in lists for word in words]

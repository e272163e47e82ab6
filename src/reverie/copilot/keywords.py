"""Scoring sections by the words that they share with a question."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from reverie.copilot.documents import Document, Words, unit, word_vectors
from reverie.copilot.words import as_phrase, stem, terms_for, without_fillers

# BM25's k1 and b.
SATURATION = 2.0
LENGTH_EFFECT = 0.4
# A word also matches those whose cosine with it is above this, and the more so the closer they are.
LEAST_LIKENESS = 0.25


class Keywords:
    """BM25 is written out, since a question's word draws on the rows of all the words that are like it."""

    def __init__(self, documents: Sequence[Document]) -> None:
        counted = [_counted_words(document) for document in documents]
        words = sorted(set(chain(*counted)))
        self.rows = {each: row for row, each in enumerate(sorted(set(map(stem, words))))}
        self.row_of_word = np.array([self.rows[stem(word)] for word in words])
        self.directions = unit(word_vectors(words))
        self.phrases = [as_phrase(each.title + each.body + each.asked) for each in documents]

        counts = np.zeros((len(self.rows), len(documents)), np.float32)
        for column, each in enumerate(counted):
            counts[:, column] = np.bincount([self.rows[stem(word)] for word in each], minlength=len(counts))
        # A word is no more common for standing in every table of a group.
        groups = np.array([document.group for document in documents])
        in_group = np.array([counts[:, groups == group].any(1) for group in np.unique(groups)])
        spread = in_group.sum(0)
        lengths = counts.sum(0) / counts.sum(0).mean()
        self.rarity = np.log1p((len(in_group) - spread + 0.5) / (spread + 0.5), dtype=np.float32)
        self.presence = counts / (counts + SATURATION * (1 - LENGTH_EFFECT + LENGTH_EFFECT * lengths))

    def knows(self, word: str) -> bool:
        return stem(word) in self.rows

    def rarity_of(self, word: str) -> float:
        return float(self.rarity[self.rows[stem(word)]] if self.knows(word) else self.rarity.max())

    def by_words(self, question: Words) -> np.ndarray:
        return np.sum([self._by_word(word) for word in sorted(set(without_fillers(question)))], axis=0)

    def by_terms(self, question: Words) -> np.ndarray:
        """By the manual's terms for the question's everyday words."""
        terms = set(map(stem, terms_for(question))) - set(map(stem, question))
        rows = sorted(self.rows[term] for term in terms if term in self.rows)
        return self.rarity[rows] @ self.presence[rows]

    def by_pairs(self, question: Words) -> np.ndarray:
        """By neighbouring words, fillers included: "how often" and "my own" say more than their halves."""
        scores = np.zeros(len(self.phrases))
        for pair in sorted(set(map(as_phrase, pairwise(question)))):
            has_it = np.array([pair in phrase for phrase in self.phrases])
            if has_it.any():
                scores -= has_it * np.log(has_it.mean())
        return scores

    def _by_word(self, word: str) -> np.ndarray:
        """In each section, the score of the word itself or of the best stand-in for it."""
        likeness = self.directions @ unit(word_vectors([word]))[0]
        likeness[self.row_of_word == self.rows.get(stem(word), -1)] = 1
        is_alike = likeness > LEAST_LIKENESS
        rows = self.row_of_word[is_alike]
        shares = np.sqrt((likeness[is_alike] - LEAST_LIKENESS) / (1 - LEAST_LIKENESS))
        weights = shares * np.minimum(self.rarity[rows], self.rarity_of(word))
        return (weights[:, None] * self.presence[rows]).max(0, initial=0)


def _counted_words(document: Document) -> Words:
    """Headings and questions count for more than the text."""
    words = document.title + document.body + 2 * (document.heading + document.asked)
    return without_fillers(words + terms_for(document.asked))

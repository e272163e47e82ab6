"""Scoring sections by how close their words' vectors lie to a question's."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from reverie.copilot.documents import Document, Words, unit, word_vectors
from reverie.copilot.words import FILLERS


class Meanings:
    """A text's gist is the sum of its words' vectors. Its topic favours the rare ones, and has no fillers."""

    def __init__(self, documents: Sequence[Document], rarity_of: Callable[[str], float]) -> None:
        self.rarity_of = rarity_of
        words = sorted(set(chain(*(each.title + each.body + each.asked for each in documents))))
        rows = {word: row for row, word in enumerate(words)}
        plain, topical = self._vectors(words)

        def directions(vectors: np.ndarray, texts: list[Words]) -> np.ndarray:
            return unit(np.array([vectors[[rows[word] for word in text]].sum(0) for text in texts]))

        gists, topics, self.lines = [], [], []
        for each in documents:
            gists.append(directions(plain, [each.title + each.body, *each.questions]).sum(0))
            topics.append(directions(topical, [each.title + each.body, each.title + each.asked]).sum(0))
            self.lines.append(
                directions(topical, [each.heading + line for line in each.blocks + each.questions])
            )
        self.gists = unit(np.array(gists))
        self.topics = unit(np.array(topics))

    def cosines(self, question: Words) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """With each section's gist, its topic, and the topics of its blocks and then its questions."""
        gist, topic = (unit(vectors.sum(0)) for vectors in self._vectors(question))
        return self.gists @ gist, self.topics @ topic, [lines @ topic for lines in self.lines]

    def _vectors(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        vectors = word_vectors(words)
        rarities = [0 if word in FILLERS else self.rarity_of(word) for word in words]
        return vectors, vectors * np.sqrt(rarities, dtype=np.float32)[:, None]

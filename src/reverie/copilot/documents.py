"""What is searched of a section: its words, and vectors for them that lie close where meanings do."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from itertools import chain

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from reverie.copilot.manual import Section
from reverie.copilot.words import words_of

Words = list[str]


@dataclass(frozen=True)
class Document:
    title: Words
    heading: Words
    blocks: list[Words]
    questions: list[Words]
    group: str

    @classmethod
    def of(cls, section: Section, questions: Sequence[str]) -> "Document":
        return cls(
            title=words_of(section.title),
            heading=words_of(section.headings[-1]),
            blocks=[words_of(block.text) for block in section.blocks],
            questions=[words_of(question) for question in questions],
            group=section.group,
        )

    @property
    def body(self) -> Words:
        return list(chain(*self.blocks))

    @property
    def asked(self) -> Words:
        return list(chain(*self.questions))


def word_vectors(words: Sequence[str]) -> np.ndarray:
    """A row for each word: the sum over its tokens."""
    tokenizer, table = _wordllama()
    encoded = tokenizer.encode_batch_fast(list(words), add_special_tokens=False)
    return np.stack([table[each.ids].sum(0, dtype=np.float32) for each in encoded])


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


@cache
def _wordllama() -> tuple[Tokenizer, np.ndarray]:
    # Its own loader overlooks the tokenizer that it ships, and would download one.
    folder = metadata.distribution("wordllama").locate_file("wordllama")
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizers/l2_supercat_tokenizer_config.json")
    return tokenizer, load_file(f"{folder}/weights/l2_supercat_256.safetensors")["embedding.weight"]

"""Text as the words that a search goes by."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from Stemmer import Stemmer

VOCABULARY = tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text(encoding="utf-8"))
FILLERS = frozenset(VOCABULARY["fillers"].split())
WORD = re.compile(r"[^\W_]+")
NAME = re.compile(r"(?<=--)[a-z]+(?:-[a-z]+)+|\b[a-z]+(?:_[a-z]+)+")
STEMMER = Stemmer("english")


def words_of(text: str) -> list[str]:
    """A name such as num_envs or --num-envs counts as its parts, and as a whole."""
    names = [name.replace("-", "_") for name in NAME.findall(text.lower())]
    return WORD.findall(text.lower()) + names


def without_fillers(words: Iterable[str]) -> list[str]:
    return [word for word in words if word not in FILLERS]


@cache
def stem(word: str) -> str:
    # The stemmer knows "normalize" but not "normalise".
    return str(STEMMER.stemWord(re.sub(r"(?<=\w{3})is(e|ing|ation)", r"iz\1", word)))


def as_phrase(words: Iterable[str]) -> str:
    """Stems between spaces, so that `in` finds one phrase in another."""
    return f" {' '.join(map(stem, words))} "


def terms_for(words: list[str]) -> list[str]:
    """The manual's terms for the everyday words among these."""
    said = as_phrase(words)
    return [term for terms, phrases in _meanings() if any(each in said for each in phrases) for term in terms]


@cache
def _meanings() -> list[tuple[list[str], list[str]]]:
    return [
        (words_of(terms), [as_phrase(words_of(phrase)) for phrase in phrases])
        for terms, phrases in VOCABULARY["terms"].items()
    ]

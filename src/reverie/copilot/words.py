"""Text as the words that a search goes by."""

import re
import tomllib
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
    return [word for word in WORD.findall(text.lower()) if word not in FILLERS] + names


@cache
def stem(word: str) -> str:
    # The stemmer knows "normalize" but not "normalise".
    return str(STEMMER.stemWord(re.sub(r"(?<=\w{3})is(e|ing|ation)", r"iz\1", word)))


def terms_for(text: str) -> list[str]:
    """The manual's terms for the everyday words in a text."""
    said = _as_phrase(text)
    return [term for terms, phrases in _meanings() if any(each in said for each in phrases) for term in terms]


@cache
def _meanings() -> list[tuple[list[str], list[str]]]:
    return [(words_of(terms), [*map(_as_phrase, said)]) for terms, said in VOCABULARY["terms"].items()]


def _as_phrase(text: str) -> str:
    return f" {' '.join(map(stem, WORD.findall(text.lower())))} "

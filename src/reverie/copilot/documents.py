"""What is searched of a section."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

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

"""The outcomes of a check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One fault of a run. Each field but the `name` is whole sentences."""

    name: str
    summary: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.summary} {self.evidence} {self.advice}"


@dataclass(frozen=True)
class Passed:
    evidence: str


class NotChecked(Exception):
    """The records do not hold what a check needs. That is not the same as passing it."""


class NotApplicable(Exception):
    """This kind of run cannot have the fault."""


Verdict = Finding | Passed

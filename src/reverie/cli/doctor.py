"""reverie doctor [RUN]"""

from dataclasses import asdict

from reverie.cli.arguments import Outcome, expect, split
from reverie.core.errors import unknown
from reverie.doctor.examination import CHECKS, examine
from reverie.doctor.installation import check_installation
from reverie.doctor.text import describe_installation, describe_run


def run(words: list[str]) -> Outcome:
    path = _parse(words)
    if path is None:
        installation = check_installation()
        return Outcome(asdict(installation), describe_installation(installation))
    examination = examine(path)
    return Outcome(asdict(examination), describe_run(examination))


def validate(words: list[str]) -> None:
    _parse(words)


def describe(words: list[str]) -> str:
    return f"\nIt looks for: {', '.join(CHECKS)}."


def _parse(words: list[str]) -> str | None:
    operands, options = split(words)
    for name in options:
        raise unknown("option", name, ["json"], "The run comes first, as in: reverie doctor runs/a")
    return expect(operands, "RUN", 0)[0]

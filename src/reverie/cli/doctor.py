"""reverie doctor [RUN]"""

import shlex
from dataclasses import asdict

from reverie.analysis.text import aligned, printable
from reverie.cli.arguments import Outcome, expect, split
from reverie.core.errors import unknown
from reverie.doctor.examination import CHECKS, Examination, examine
from reverie.doctor.installation import Health, Installation, check_installation
from reverie.experiment.folder import RunFolder
from reverie.experiment.run_config import ARRAYS
from reverie.experiment.stored_names import given_as_objects

# Nothing in the folder tells the two apart but the lock, and trying that could turn a resume away.
STATUS_WORDS = {"running": "running or killed"}


def run(words: list[str]) -> Outcome:
    path = _parse(words)
    if path is None:
        installation = check_installation()
        return Outcome(asdict(installation), _describe_installation(installation))
    examination = examine(path)
    return Outcome(asdict(examination), _describe_run(examination))


def validate(words: list[str]) -> None:
    _parse(words)


def describe(words: list[str]) -> str:
    return f"\nIt looks for: {', '.join(CHECKS)}."


def _parse(words: list[str]) -> str | None:
    operands, options = split(words)
    for name in options:
        raise unknown("option", name, ["json"], "The run comes first, as in: reverie doctor runs/a")
    return expect(operands, "RUN", 0)[0]


def _describe_run(examination: Examination) -> str:
    status = STATUS_WORDS.get(examination.status, examination.status)
    title = (
        f"{examination.agent} on {examination.env}: {status}, with metrics up to step {examination.steps:,}."
    )
    sections = [printable(title)]
    for finding in examination.findings:
        sections.append(f"{finding.name}: {finding.summary}\n  {finding.evidence}\n  {finding.advice}")
    if any("`--" in finding.advice for finding in examination.findings):
        sections.append(printable(_how_to_train_again(RunFolder(examination.run))))
    if not examination.findings:
        gaps = ", but not every check could be made" if examination.not_checked else ""
        sections.append(f"No fault was found{gaps}.")
    for heading, reasons in {"Not checked": examination.not_checked, "Passed": examination.passed}.items():
        if reasons:
            sections.append(_section(heading, [[name, reason] for name, reason in reasons.items()]))
    if examination.not_applicable:
        sections.append(f"These do not apply to this run: {', '.join(examination.not_applicable)}.")
    return "\n\n".join(sections)


def _how_to_train_again(folder: RunFolder) -> str:
    settings = folder.read_config()
    objects = given_as_objects(settings)
    if settings.get("demos") == ARRAYS:
        objects.append("demos")
    if objects:
        return f"No command can give this run its {' and '.join(objects)}, so change the Python call."
    command = shlex.join(["reverie", "train", "--config", str(folder.config)])
    return f"To train again with a change, add it to: {command}"


def _describe_installation(installation: Installation) -> str:
    versions = [[name, version or "not installed"] for name, version in installation.versions.items()]
    sections = [_section("Versions", versions)]
    broken = []
    groups = {
        "Devices": installation.devices,
        "Extras": installation.extras,
        "Rendering": installation.rendering,
    }
    for heading, group in groups.items():
        sections.append(_section(heading, [[name, each.state, _words(each)] for name, each in group.items()]))
        broken += [name for name, each in group.items() if each.state == "broken"]
    sections.append(f"Broken: {'; '.join(broken)}." if broken else "Everything that is installed works.")
    return "\n\n".join(sections)


def _words(health: Health) -> str:
    detail = printable(health.detail)
    return f"{detail.rstrip('.')}. {health.fix}" if health.fix else detail


def _section(heading: str, rows: list[list[str]]) -> str:
    return "\n".join([heading, aligned([["", *row] for row in rows])])

"""The doctor's reports, for a terminal."""

import shlex

from reverie.analysis.text import aligned, printable
from reverie.doctor.examination import Examination
from reverie.doctor.installation import Health, Installation
from reverie.experiment.folder import RunFolder
from reverie.experiment.run_config import ARRAYS
from reverie.experiment.stored_names import given_as_objects

# Nothing in the folder tells the two apart but the lock, and trying that could turn a resume away.
STATUS_WORDS = {"running": "running or killed"}


def describe_run(examination: Examination) -> str:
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


def describe_installation(installation: Installation) -> str:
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

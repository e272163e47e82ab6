"""A sweep's folder as a source of scores: its finished runs, each with the setting that it tried."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reverie.core.errors import ReverieError
from reverie.core.sharing import is_hidden, shareable
from reverie.experiment.config_file import check_version
from reverie.experiment.folder import RunFolder

VERSION = 1
SWEEP_FILE = "sweep.json"
TRIALS = "trials"
TRIAL_FILE = "trial.json"


def holds_sweep(path: Path) -> bool:
    return (path / SWEEP_FILE).is_file()


def read_record(path: Path, *tables: str) -> dict[str, Any]:
    """One of a sweep's JSON files, which must have these tables."""
    try:
        record = dict(json.loads(path.read_bytes()))
        check_version(record["version"], VERSION, path)
        return record | {name: dict(record[name]) for name in tables}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ReverieError(f"{path} is damaged, or was saved by another program: {error!r}.") from error


def runs_of_sweep(path: Path) -> Iterator[tuple[RunFolder, str]]:
    """Each run of its trials, and the words that tell its setting from the others."""
    read_record(path / SWEEP_FILE)
    with_secrets: dict[str, int] = {}
    for file in sorted(path.glob(f"{TRIALS}/*/{TRIAL_FILE}")):
        labels: Mapping[str, Any] = read_record(file, "labels")["labels"]
        labels = {name: each for name, each in labels.items() if name not in ("agent", "env")}
        words = "".join(f" {name}={each}" for name, each in shareable(labels).items())
        if is_hidden(words):
            # Settings that differ only in a secret must stay apart.
            words += f" ({with_secrets.setdefault(repr(labels), len(with_secrets) + 1)})"
        for run in sorted(file.parent.glob("seed-*/")):
            yield RunFolder(run), words

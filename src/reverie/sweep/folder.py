"""A sweep's folder: its files, its locks, and the settings that a restart must keep."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from reverie.analysis.sweeps import SWEEP_FILE, TRIAL_FILE, TRIALS, VERSION, holds_sweep, read_record
from reverie.core.errors import ReverieError
from reverie.core.files import write_text, writing
from reverie.experiment.config_file import differences
from reverie.experiment.folder import RunFolder
from reverie.sweep.config import without_secrets

JOURNAL = "study.journal"


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = RunFolder(path).path
        self.record = self.path / SWEEP_FILE
        self.journal = self.path / JOURNAL
        self.log = self.path / "sweep.log"
        self.summary = self.path / "summary.json"
        self.table = self.path / "trials.csv"
        self.history = self.path / "history.png"
        self.importance = self.path / "importance.png"
        self.best = self.path / "best.toml"

    @property
    def holds_sweep(self) -> bool:
        return holds_sweep(self.path)

    def trial(self, index: int) -> Path:
        return self.path / TRIALS / f"{index:04d}"

    def fresh(self, index: int) -> Path:
        """A longer search may find another best, so each has a folder of its own."""
        return self.path / "fresh" / f"{index:04d}"

    def check_free(self, study: str | None) -> None:
        """The study's own files may be there: another task is making the sweep, or was killed at it."""
        if self.path.exists() and not self.path.is_dir():
            raise ReverieError(f"out={self.path} is a file. Name a new or empty folder.")
        own = Path(without_secrets(study or JOURNAL)).name
        others = [entry for entry in self.path.glob("[!.]*") if not entry.name.startswith(own)]
        if others and not self.holds_sweep:
            raise ReverieError(f"{self.path} is not empty, and holds no sweep. Name another out.")

    def new_study_name(self, is_shared: bool) -> str:
        """In a database that others use, folders of one name must not share a study."""
        return f"{self.path.name}-{uuid.uuid4().hex[:8]}" if is_shared else "sweep"

    def write_record(self, study_name: str, settings: Mapping[str, Any]) -> None:
        write_json(self.record, {"study_name": study_name, "settings": settings})

    def check_same(self, settings: Mapping[str, Any]) -> str:
        """The name of the study, if the sweep that is here has these settings."""
        record = read_record(self.record, "settings")
        # `differences` passes over new names, which a newer release may add.
        added = {name: "unset" for name in settings if name.startswith("vary.")}
        stored = added | record["settings"]
        # An option that has come to be varied is named once.
        others = tuple(name for name in stored if not name.startswith("vary."))
        if changed := differences(stored, settings, others) or differences(stored, settings, ()):
            raise ReverieError(
                f"{self.path} holds a sweep with other settings: {'; '.join(changed)}. "
                "Give the ones that it had, or name another out."
            )
        return str(record.get("study_name"))

    def write_trial(self, index: int, labels: Mapping[str, str]) -> None:
        write_json(self.trial(index) / TRIAL_FILE, {"labels": labels})


def write_json(path: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    record = {"version": VERSION, **content}
    write_text(path, json.dumps(record, indent=2) + "\n")
    return record


@contextmanager
def holding_lock(folder: Path, name: str = "turn") -> Iterator[None]:
    """Wait for a lock. The operating system holds it, so a killed process never leaves one behind."""
    lock = filelock.FileLock(folder / f".{name}.lock")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()

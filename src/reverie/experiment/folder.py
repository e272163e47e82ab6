"""A run's folder: its files, its lock and its checkpoints."""

import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from reverie.core.errors import ReverieError, warn
from reverie.core.files import PARTIAL_PREFIX, WriteError, user_path, warning_if_unwritable, write_text
from reverie.core.protocols import State
from reverie.core.sharing import shareable
from reverie.core.terminal import printable
from reverie.experiment import tensor_file
from reverie.experiment.config_file import check_version, read_config

LOCK_NAME = ".lock"
CHECKPOINTS_KEPT = 2
CHECKPOINT_NAME = re.compile(r"step-([0-9]{12}|[1-9][0-9]{12,})\.safetensors")
# safetensors has a temporary file of its own.
PARTIAL_NAME = re.compile(rf"{re.escape(PARTIAL_PREFIX)}.+|\.tmp[A-Za-z0-9]{{6}}")
SUMMARY_VERSION = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ReverieError(
                f"A run is named by its path, such as run.path, not by a {type(path).__name__}."
            )
        # Absolute, because a simulator may change the working folder.
        self.path = user_path(path).absolute()
        self.config = self.path / "config.toml"
        self.summary = self.path / "summary.json"
        self.policy = self.path / "policy.safetensors"
        self.best = self.path / "best.safetensors"
        self.curve = self.path / "curve.png"
        self.model_picture = self.path / "model.png"
        self.dream = self.path / "dream.gif"
        self.league = self.path / "league"
        self.opponents = self.path / "opponents"
        self.log = self.path / "train.log"
        self.recording = self.path / "recording"
        self.eval_recording = self.path / "eval-recording"
        self.checkpoints = self.path / "checkpoints"
        try:
            # Even looking fails if the name is too long, or the folder is someone else's.
            self.config.exists()
        except OSError as error:
            raise ReverieError(f"Cannot use the folder {self.path}: {error.strerror}.") from error

    @classmethod
    def create_unnamed(cls, agent: str, env: str) -> "RunFolder":
        words = [re.sub(r"[^\w.-]+", "-", name).strip("-")[:60] for name in (agent, env)]
        stem = "-".join([*words, time.strftime("%Y%m%d-%H%M%S")])
        for number in itertools.count(1):
            path = Path("runs", stem if number == 1 else f"{stem}-{number}")
            if _make_folder(path):
                break
        return cls(path)

    @property
    def holds_run(self) -> bool:
        return self.config.is_file()

    def check_empty(self) -> None:
        try:
            if self.path.exists() and not self.path.is_dir():
                raise ReverieError(f"out={self.path} is a file. Name a new or empty folder.")
            names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        except OSError as error:
            raise ReverieError(f"Cannot use the folder {self.path}: {error.strerror}.") from error
        if any(name != LOCK_NAME and not name.startswith(PARTIAL_PREFIX) for name in names):
            message = f"{self.path} is not empty, and is never overwritten. Name another out."
            if self.holds_run:
                message += " To go on with its run, use `reverie resume` or resume_if_exists."
            raise ReverieError(message)

    def read_config(self) -> dict[str, Any]:
        if not self.path.is_dir():
            raise ReverieError(f"There is no run folder at {self.path}.")
        if not self.holds_run:
            self.refuse_several_runs()
            raise ReverieError(f"{self.path} is not a run folder, or is damaged: it has no config.toml.")
        settings = read_config(self.config)
        for name in ("agent", "env"):
            if name not in settings:
                raise ReverieError(f"{self.config} is damaged: it names no {name}.")
        return settings

    def refuse_several_runs(self) -> None:
        """The `out` of several seeds or of a sweep is easily taken for a run."""
        for pattern in ("seed-*", "trials/*/seed-*"):
            for config in sorted(self.path.glob(f"{pattern}/{self.config.name}")):
                example = printable(str(config.parent))
                raise ReverieError(f"{self.path} is a folder of runs. Name one of them, such as {example}.")

    def check_unlocked(self) -> None:
        if (self.path / LOCK_NAME).exists():
            with self.locked():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so it dies with its process."""
        _make_folder(self.path)
        lock = filelock.FileLock(self.path / LOCK_NAME)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ReverieError(f"Another process is running in {self.path}. Stop it, or wait.") from None
        except OSError as error:
            raise ReverieError(f"Cannot write to the folder {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def remove_partial_files(self) -> None:
        """Clear what a kill left of a save."""
        for folder in (self.path, self.checkpoints, self.league):
            for file in folder.glob(".*"):
                if PARTIAL_NAME.fullmatch(file.name) and file.is_file():
                    file.unlink()

    def read_summary(self) -> dict[str, Any]:
        """The summary, or nothing if it is lost: a checkpoint has all that it takes to go on."""
        try:
            summary = dict(json.loads(self.summary.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}
        check_version(summary.get("version", SUMMARY_VERSION), SUMMARY_VERSION, self.summary)
        return summary

    def write_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        settings = None
        # An error may quote any of the run's secrets.
        if summary.get("error"):
            with suppress(ReverieError):
                settings = self.read_config()
        summary = shareable({"version": SUMMARY_VERSION, **summary}, settings)
        with warning_if_unwritable("Checkpoints and policies do not depend on it."):
            write_text(self.summary, json.dumps(summary, indent=2) + "\n")
        return summary

    def checkpoint_files(self) -> list[Path]:
        """Oldest first. A file of any other name, such as a user's copy, is neither read nor pruned."""
        files = [file for file in self.checkpoints.glob("step-*") if CHECKPOINT_NAME.fullmatch(file.name)]
        return sorted(filter(Path.is_file, files), key=lambda file: (len(file.name), file.name))

    def save_checkpoint(self, steps: int, state: State) -> Path:
        _make_folder(self.checkpoints)
        path = self.checkpoints / f"step-{steps:012d}.safetensors"
        tensor_file.save(path, "checkpoint", state)
        files = self.checkpoint_files()
        kept = files[: files.index(path) + 1][-CHECKPOINTS_KEPT:]
        # Any later ones are the damaged ones that this run fell back from.
        for file in set(files) - set(kept):
            # One that another program holds open goes with the next save.
            with suppress(OSError):
                file.unlink()
        return path

    def load_checkpoint(self) -> State | None:
        """The newest checkpoint that is whole. None if the run died before its first save."""
        faults: list[ReverieError] = []
        for file in reversed(self.checkpoint_files()):
            try:
                state = tensor_file.load(file, "checkpoint")
            except tensor_file.DamagedFileError as fault:
                faults.append(fault)
                continue
            if faults:
                warn(f"{faults[0]} Going on from {file.name} instead.")
            return state
        if faults:
            raise faults[0]
        if self.policy.exists():
            raise ReverieError(f"{self.path} is damaged: it has a policy, but no checkpoint to go on from.")
        return None


def _make_folder(path: Path) -> bool:
    """Whether it was this call that made the folder."""
    try:
        path.mkdir(parents=True)
    except OSError as error:
        if not path.is_dir():
            raise WriteError(f"Cannot create the folder {path}: {error.strerror}.") from error
        return False
    return True

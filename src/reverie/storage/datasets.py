"""Minari datasets: reading any, and writing one so that a kill costs only the unfinished episodes."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from reverie.core import action_history, spaces
from reverie.core.errors import ReverieError, require
from reverie.core.files import PARTIAL_PREFIX, is_taken, write_text, writing
from reverie.core.records import Spec
from reverie.core.tree import Tree
from reverie.storage.trajectories import Trajectory

METADATA = "metadata.json"
OWNER_KEY = "reverie_run"


def data_folder(path: Path) -> Path | None:
    """A dataset is named by its own folder, or by the `data` folder inside."""
    return next((folder for folder in (path / "data", path) if (folder / METADATA).is_file()), None)


def local_dataset(name: str) -> Path | None:
    """Where Minari keeps the dataset of this id, if it has been downloaded or made here."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))
    return data_folder(root / name)


def read_dataset(folder: Path) -> tuple[Space, Space, Iterator[dict[str, Any]]]:
    """The observation space, the action space, and each episode's arrays."""
    storages = require("minari.dataset.minari_storage", "minari")
    metadata = storages.MinariStorage.read_raw_metadata(folder)
    if not {"observation_space", "action_space"} <= set(metadata):
        # Minari would find them by importing whatever the file names.
        raise ReverieError("its metadata does not state its spaces")
    storage = storages.MinariStorage.read(folder)
    # One at a time: Minari's Arrow reader would open every file at once.
    episodes = (each for index in range(storage.total_episodes) for each in storage.get_episodes([index]))
    return storage.observation_space, storage.action_space, episodes


class DatasetWriter:
    """Minari's own writers change their files in place. So each episode is written aside, and then moved in.

    The format is Arrow, which has a folder for each episode. Images stay exact.
    """

    def __init__(self, path: Path, spec: Spec, about: dict[str, str], *, append: bool = False) -> None:
        check_destination(path, append=append)
        self.spec = spec
        self._observation_space = action_history.without_history(spec).observation_space
        """A history follows from the actions, so a dataset serves a run with any."""
        self.folder = path / "data"
        self.staging = path / f"{PARTIAL_PREFIX}episode"
        with writing(path):
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(self.staging, ignore_errors=True)
            self.storage = require("minari.dataset.minari_storage", "minari").MinariStorage.new(
                self.staging,
                self._observation_space,
                spec.action_space,
                data_format="arrow",
                jpeg_encoding=False,
            )
        self.metadata = self.storage.read_raw_metadata(self.staging) | about | _identity(path)
        if (self.folder / METADATA).exists():
            self._continue(self.storage.read_raw_metadata(self.folder))
        self._write_metadata()
        # Minari rewrites this file for each episode, and the bounds of an image would make it large.
        write_text(self.staging / METADATA, json.dumps({"total_episodes": 0, "total_steps": 0}))

    @property
    def size(self) -> tuple[int, int]:
        """In episodes and steps."""
        return self.metadata["total_episodes"], self.metadata["total_steps"]

    @property
    def owner(self) -> str | None:
        """Stands for the run that last opened it, and for where that run records."""
        return self.metadata.get(OWNER_KEY, {}).get("name")

    def size_when_opened_at(self, steps: int) -> tuple[int, int] | None:
        """If its owner last opened it at this step of the run."""
        opened = self.metadata.get(OWNER_KEY, {})
        return tuple(opened["size"]) if opened.get("steps") == steps else None

    def claim(self, owner: str, steps: int) -> None:
        self.metadata[OWNER_KEY] = {"name": owner, "steps": steps, "size": self.size}
        self._write_metadata()

    def cut_back(self, episodes: int, steps: int) -> None:
        later = range(episodes, self.metadata["total_episodes"])
        if later:
            self.metadata |= {"total_episodes": episodes, "total_steps": steps}
            self._write_metadata()
        for number in later:
            shutil.rmtree(self.folder / str(number), ignore_errors=True)

    def write(self, trajectory: Trajectory) -> None:
        number = self.metadata["total_episodes"]
        terminations = (trajectory.cont == 0).numpy()
        truncations = np.zeros_like(terminations)
        truncations[-1] = not terminations[-1]
        episode = require("minari.data_collector", "minari").EpisodeBuffer(
            id=number,
            observations=_as_gymnasium(
                self._observation_space, action_history.split(self.spec, trajectory.obs)[0]
            ),
            actions=_as_gymnasium(self.spec.action_space, trajectory.action),
            rewards=trajectory.reward.numpy(),
            terminations=terminations,
            truncations=truncations,
            infos={key: _as_info(values) for key, values in trajectory.info.items()},
        )
        written, kept = self.staging / str(number), self.folder / str(number)
        with writing(kept):
            self.storage.update_episodes([episode])
            for file in written.iterdir():
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
            # One that a kill left here was never counted.
            shutil.rmtree(kept, ignore_errors=True)
            written.rename(kept)
        self.metadata["total_episodes"] += 1
        self.metadata["total_steps"] += len(trajectory)
        self._write_metadata()

    def close(self) -> None:
        """A dataset with no episode is taken away, or it would stand in the way of a second try."""
        shutil.rmtree(self.staging, ignore_errors=True)
        if not self.metadata["total_episodes"]:
            with suppress(OSError):
                (self.folder / METADATA).unlink()
                self.folder.rmdir()

    def _continue(self, stored: dict[str, Any]) -> None:
        for name in ("observation_space", "action_space", "data_format", "jpeg_encoding"):
            if stored.get(name) != self.metadata[name]:
                shutil.rmtree(self.staging, ignore_errors=True)
                raise ReverieError(f"Cannot add to the dataset {self.folder.parent}: its {name} is another.")
        self.metadata = stored

    def _write_metadata(self) -> None:
        write_text(self.folder / METADATA, json.dumps(self.metadata))


def check_destination(path: Path | None, *, append: bool = False) -> None:
    require("minari", "minari")
    require("pyarrow", "minari")
    if path is None:
        return
    taken = is_taken(path)
    # A kill may have left the folder before its metadata.
    data = path / "data"
    is_dataset = (data / METADATA).is_file() or (data.is_dir() and not any(data.glob("[!.]*")))
    if taken and not (append and is_dataset):
        raise ReverieError(
            f"{path} is not empty, and is never overwritten. Name another folder to record in."
        )


def _identity(path: Path) -> dict[str, str]:
    name = re.sub(r"[^-\w]+", "-", path.name)
    return {
        "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
        "minari_version": require("minari", "minari").__version__,
    }


def _as_gymnasium(space: Space, values: Tree) -> Any:
    return spaces.from_arrays(space, spaces.map_space(lambda _, leaf: leaf.numpy(), space, values))


def _as_info(values: torch.Tensor) -> Any:
    """Minari cannot read back an array that has one axis, but it can a list."""
    return values.tolist() if values.dim() == 1 else values.to(torch.int8).numpy()

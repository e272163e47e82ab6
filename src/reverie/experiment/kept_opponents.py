"""A run's own copies of the policy files that it plays against. The originals may change, or go."""

import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.core.files import replacing, writing
from reverie.envs.opponents import names_file
from reverie.experiment.folder import RunFolder
from reverie.experiment.policy_file import find_policy
from reverie.experiment.stored_names import OPPONENTS


def keep_opponents(folder: RunFolder, settings: Mapping[str, Any]) -> None:
    for name in filter(names_file, map(settings.get, OPPONENTS)):
        if not (copy := _copy_of(str(name), folder)).exists():
            with writing(copy):
                copy.parent.mkdir(exist_ok=True)
            with replacing(copy) as partial:
                shutil.copyfile(find_policy(str(name)), partial)


def as_kept(opponent: Any, run: str | Path | None) -> Any:
    """The run's copy in place of an opponent's name, if it has one."""
    if run is None or not names_file(opponent):
        return opponent
    copy = _copy_of(opponent, RunFolder(run))
    return str(copy) if copy.is_file() else opponent


def _copy_of(name: str, folder: RunFolder) -> Path:
    return folder.opponents / f"{zlib.crc32(name.encode(errors='surrogateescape')):08x}.safetensors"

"""`demos=`: a dataset, an earlier run or plain arrays, as trajectories that fit the env."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from reverie.core import action_history, masks, spaces
from reverie.core.errors import ReverieError, warn
from reverie.core.files import user_path
from reverie.core.records import Spec
from reverie.core.space_format import outline, rebuild_spec
from reverie.experiment.folder import RunFolder
from reverie.experiment.run_config import ARRAYS
from reverie.nets.actions import PastActions
from reverie.storage import datasets
from reverie.storage.arrays import NAMES, check_stacks, from_arrays, unmask_taken_actions
from reverie.storage.trajectories import Trajectory, from_replay_state

UNREADABLE = (OSError, ValueError, KeyError, TypeError, EOFError, AssertionError, zipfile.BadZipFile)


def read_demos(source: Any, spec: Spec, *, outcomes: bool) -> tuple[list[Trajectory], str]:
    """The trajectories, and where they came from. Without `outcomes`, rewards may be missing."""
    found, name = _read(source, action_history.without_history(spec), outcomes)
    if spec.action_history:
        past = PastActions(spec.action_space, spec.action_history)
        for each in found:
            each.obs = action_history.join(spec, each.obs, past.of_episode(each.action))
    return found, name


def _read(source: Any, spec: Spec, outcomes: bool) -> tuple[list[Trajectory], str]:
    name = "the arrays"
    try:
        if isinstance(source, str):
            name = source
            name, episodes = _open(source, spec)
        else:
            episodes = iter([source] if isinstance(source, Mapping) else source)
        found = [each for arrays in episodes for each in from_arrays(arrays, spec, outcomes=outcomes) if each]
        check_stacks(found, spec)
        unmask_taken_actions(found, spec.action_space)
    except ReverieError as error:
        raise ReverieError(f"Cannot take demos from {name}: {str(error).rstrip('.')}.") from error
    except UNREADABLE as error:
        raise ReverieError(
            f"Cannot take demos from {name}: it is damaged, or of another kind ({error})."
        ) from error
    if not found:
        raise ReverieError(f"Cannot take demos from {name}: it is empty.")
    return found, name


def _open(source: str, spec: Spec) -> tuple[str, Iterator[Mapping[str, Any]]]:
    if source == ARRAYS:
        raise ReverieError("they were passed from Python, so pass them again as demos=")
    path = user_path(source)
    if path.is_file():
        return source, iter([_read_npz(path)])
    if RunFolder(path).holds_run:
        return _open_run(RunFolder(path), spec)
    folder = datasets.data_folder(path) if path.exists() else datasets.local_dataset(source)
    if folder is None and path.exists():
        raise ReverieError("it is empty, or is neither a Minari dataset nor a run folder")
    if folder is None:
        raise ReverieError("there is no such file, folder or local Minari dataset")
    return source, _open_dataset(folder, spec)


def _read_npz(path: Path) -> dict[str, Any]:
    """The leaves of a Dict space are named as `observations/goal`."""
    if not zipfile.is_zipfile(path):
        raise ReverieError("a file must be a NumPy .npz. A dataset or a run is named by its folder")
    arrays = {}
    with np.load(path, allow_pickle=False) as file:
        for name in file:
            try:
                arrays[tuple(name.split("/"))] = file[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                _pass_over_objects(name, path)
    return spaces.assemble(list(arrays), list(arrays.values())) if arrays else {}


def _pass_over_objects(name: str, path: Path) -> None:
    """Python objects are pickled, so reading them could run any code."""
    column, _, key = name.partition("/")
    column = column.strip().lower()
    cause = "holds Python objects, which are never unpickled"
    is_a_column = any(column in (own, *others) for own, others in NAMES.items())
    if column == "infos" and not key:
        warn(f"The array '{name}' of {path} {cause}. Save any masks as infos/{masks.KEY}.")
    elif is_a_column and (column != "infos" or key.startswith(masks.KEY)):
        raise ReverieError(f"its array '{name}' {cause}. Save it as an array of numbers")


def _open_dataset(folder: Path, spec: Spec) -> Iterator[Mapping[str, Any]]:
    observation_space, action_space, episodes = datasets.read_dataset(folder)
    spaces.check_supported(observation_space, "dataset's observation")
    spaces.check_supported(action_space, "dataset's action")
    _check_spaces(observation_space, action_space, spec)
    return episodes


def _open_run(run: RunFolder, spec: Spec) -> tuple[str, Iterator[Mapping[str, Any]]]:
    recorded = [path for path in (run.recording, run.eval_recording) if datasets.data_folder(path)]
    if len(recorded) > 1:
        raise ReverieError(f"it has two recordings. Name {recorded[0]} or {recorded[1]}")
    if recorded:
        return str(recorded[0]), _open_dataset(recorded[0] / "data", spec)
    checkpoint = run.load_checkpoint()
    replay = None if checkpoint is None else checkpoint["flow"].get("storage")
    if checkpoint is None or not isinstance(replay, dict) or "written" not in replay:
        raise ReverieError(
            "that run has no recording and no replay. Make one with `reverie eval RUN --record`"
        )
    trained = rebuild_spec(checkpoint["spec"])
    is_stacked_alike = trained.frame_stack == spec.frame_stack
    own_space = action_history.without_history(trained).observation_space
    _check_spaces(own_space if is_stacked_alike else None, trained.action_space, spec)
    episodes = (_as_arrays(each, trained) for each in from_replay_state(replay, trained.frame_stack))
    return f"the replay of {run.path}", episodes


def _as_arrays(trajectory: Trajectory, trained: Spec) -> dict[str, Any]:
    return {
        "observations": action_history.split(trained, trajectory.obs)[0],
        "actions": trajectory.action,
        "rewards": trajectory.reward,
        "terminations": trajectory.cont == 0,
        "infos": trajectory.info,
    }


def _check_spaces(observations: Space | None, actions: Space, spec: Spec) -> None:
    """With no `observations`, the arrays' shapes have to tell."""
    if outline(actions, "action") != outline(spec.action_space, "action"):
        raise ReverieError(f"its action space is {actions}, but the env's is {spec.action_space}")
    if observations is None:
        return
    readings = [observations, spaces.stacked(observations, spec.frame_stack)][: 1 + (spec.frame_stack > 1)]
    if outline(spec.observation_space, "observation") not in [
        outline(each, "observation") for each in readings
    ]:
        raise ReverieError(
            f"its observation space is {observations}, but the env's is {spec.observation_space}"
        )

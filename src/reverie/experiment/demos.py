"""`demos=`: a log, a dataset, an earlier run or plain arrays, as trajectories that fit the env."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from reverie.core import action_history, masks, spaces
from reverie.core.errors import ReverieError, warn
from reverie.core.files import user_path
from reverie.core.records import Spec
from reverie.core.space_format import outline, rebuild_spec
from reverie.experiment.folder import RunFolder
from reverie.experiment.run_config import ARRAYS
from reverie.nets.actions import PastActions
from reverie.storage import datasets
from reverie.storage.arrays import NAMES, check_stacks, from_arrays, named_columns, unmask_taken_actions
from reverie.storage.log_episodes import LogEpisodes
from reverie.storage.logged_actions import GLITCH, find_glitch, logged_actions
from reverie.storage.logs import Columns, is_frame, read_log
from reverie.storage.trajectories import Trajectory, from_replay_state

NAME_THE_COLUMNS = 'A table needs columns, as in columns={"obs": ["x", "v"], "action": ["u"], "reward": "r"}'
UNREADABLE = (OSError, ValueError, KeyError, TypeError, EOFError, AssertionError, zipfile.BadZipFile)


class Demos:
    """A log is read once, whether it is asked for its spaces, its trajectories or both."""

    def __init__(self, source: Any, columns: Columns) -> None:
        self.source = source
        self.columns = columns
        self.name = source if isinstance(source, str) else "the table" if columns.given else "the arrays"
        self._log: LogEpisodes | None = None
        self._gaps = 0
        self._pauses = 0

    def spec(self, may_choose: bool, *, outcomes: bool, is_bounded: bool = False) -> Spec:
        """For a run with no env. Box actions have the range that was recorded."""
        with self._naming_the_source():
            if log := self._as_log(outcomes):
                seen, taken = log.spaces(may_choose and self.columns.discrete is not False, is_bounded)
                return Spec(observation_space=seen, action_space=taken, max_episode_steps=log.longest)
            stated = _stated_spaces(self.source)
            if stated is not None:
                return Spec(observation_space=stated[0], action_space=stated[1])
            source = _read_npz(user_path(self.source)) if isinstance(self.source, str) else self.source
            return _spec_of_arrays(
                [source] if isinstance(source, Mapping) else source, may_choose, is_bounded
            )

    def read(self, spec: Spec, *, outcomes: bool) -> list[Trajectory]:
        """Without `outcomes`, rewards may be missing."""
        own_spec = action_history.without_history(spec)
        with self._naming_the_source():
            found = self._trajectories(own_spec, outcomes)
            if not found:
                raise ReverieError("it is empty")
            check_stacks(found, own_spec)
            unmask_taken_actions(found, spec.action_space)
        if spec.action_history:
            past = PastActions(spec.action_space, spec.action_history)
            for each in found:
                each.obs = action_history.join(spec, each.obs, past.of_episode(each.action))
        return found

    def describe(self, found: list[Trajectory]) -> str:
        words = f"Took {sum(map(len, found)):,} steps in {len(found):,} episodes from {self.name}"
        gaps = f". Rows with an empty cell, which breaks the episode there: {self._gaps:,}"
        return (
            words + gaps * bool(self._gaps) + f". Pauses in its time: {self._pauses:,}" * bool(self._pauses)
        )

    def _trajectories(self, spec: Spec, outcomes: bool) -> list[Trajectory]:
        if log := self._as_log(outcomes):
            # Its columns are not needed again.
            self._log, self._gaps, self._pauses = None, log.gaps, log.pauses
            return log.trajectories(spec)
        if isinstance(self.source, str):
            self.name, episodes = _open(self.source, spec)
        else:
            episodes = iter([self.source] if isinstance(self.source, Mapping) else self.source)
        return [each for arrays in episodes for each in from_arrays(arrays, spec, outcomes=outcomes) if each]

    def _as_log(self, outcomes: bool) -> LogEpisodes | None:
        source = self.source
        if isinstance(source, str) and source == ARRAYS:
            raise ReverieError("they were passed from Python, so pass them again as demos=")
        if not self.columns.given:
            is_file = isinstance(source, str) and user_path(source).is_file()
            if is_frame(source) or (is_file and not zipfile.is_zipfile(user_path(source))):
                raise ReverieError(f"a file must be a NumPy .npz, or else a table. {NAME_THE_COLUMNS}")
            return None
        if isinstance(source, str) and not user_path(source).exists():
            raise ReverieError("there is no such file. Give its path as demos")
        if outcomes and self.columns.reward is None:
            raise ReverieError("columns names no reward, which only bc can do without")
        if isinstance(source, list | tuple) or (isinstance(source, str) and user_path(source).is_dir()):
            raise ReverieError("columns are those of one CSV file or one DataFrame")
        if self._log is None:
            self._log = LogEpisodes(
                read_log(user_path(source) if isinstance(source, str) else source, self.columns)
            )
        return self._log

    @contextmanager
    def _naming_the_source(self) -> Iterator[None]:
        try:
            yield
        except ReverieError as error:
            cause = str(error)
            if (
                self.columns.given
                and isinstance(self.source, str)
                and cause.startswith(str(user_path(self.source)))
            ):
                raise
            raise ReverieError(
                f"Cannot take demos from {self.name}: {cause.removesuffix('.')}"
                + "." * (not cause.endswith("?"))
            ) from error
        except UNREADABLE as error:
            raise ReverieError(
                f"Cannot take demos from {self.name}: it is damaged, or of another kind ({error})."
            ) from error


def _stated_spaces(source: Any) -> tuple[Space, Space] | None:
    """Those that a dataset or a run holds. None for arrays."""
    if not isinstance(source, str) or user_path(source).is_file():
        return None
    run = RunFolder(user_path(source))
    if not run.holds_run:
        return datasets.read_dataset(_dataset_folder(source))[:2]
    if (recording := _recording_of(run)) is not None:
        return datasets.read_dataset(recording / "data")[:2]
    trained = action_history.without_history(rebuild_spec(_checkpoint_with_replay(run)["spec"]))
    if trained.frame_stack > 1:
        raise ReverieError("that run stacks frames, so name its env too")
    return trained.observation_space, trained.action_space


def _spec_of_arrays(episodes: Sequence[Mapping[str, Any]], may_choose: bool, is_bounded: bool) -> Spec:
    columns = [named_columns(each, outcomes=False) for each in episodes]
    if not columns or any(isinstance(columns[0][name], Mapping) for name in ("observations", "actions")):
        raise ReverieError("with no env, observations and actions must each be one array")
    seen = np.asarray(columns[0]["observations"])
    taken = np.concatenate([np.asarray(each["actions"], np.float32) for each in columns])
    if not len(taken) or not np.isfinite(taken).all():
        raise ReverieError("its actions are empty, or not all finite")
    if not is_bounded and (glitch := find_glitch(taken.reshape(len(taken), -1))):
        raise ReverieError(f"row {glitch[0]} of its actions {GLITCH}")
    is_image = seen.dtype == np.uint8
    return Spec(
        observation_space=Box(0, 255, seen.shape[1:], np.uint8)
        if is_image
        else Box(-np.inf, np.inf, seen.shape[1:] or (1,)),
        action_space=logged_actions(taken.reshape(len(taken), *(taken.shape[1:] or (1,))), may_choose),
    )


def _open(source: str, spec: Spec) -> tuple[str, Iterator[Mapping[str, Any]]]:
    path = user_path(source)
    if path.is_file():
        return source, iter([_read_npz(path)])
    if RunFolder(path).holds_run:
        return _open_run(RunFolder(path), spec)
    return source, _open_dataset(_dataset_folder(source), spec)


def _dataset_folder(source: str) -> Path:
    path = user_path(source)
    folder = datasets.data_folder(path) if path.exists() else datasets.local_dataset(source)
    if folder is None and path.exists():
        raise ReverieError("it is empty, or is neither a Minari dataset nor a run folder")
    if folder is None:
        raise ReverieError("there is no such file, folder or local Minari dataset")
    return folder


def _read_npz(path: Path) -> dict[str, Any]:
    """The leaves of a Dict space are named as `observations/goal`."""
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


def _recording_of(run: RunFolder) -> Path | None:
    recorded = [path for path in (run.recording, run.eval_recording) if datasets.data_folder(path)]
    if len(recorded) > 1:
        raise ReverieError(f"it has two recordings. Name {recorded[0]} or {recorded[1]}")
    return next(iter(recorded), None)


def _checkpoint_with_replay(run: RunFolder) -> dict[str, Any]:
    checkpoint = run.load_checkpoint()
    replay = None if checkpoint is None else checkpoint["flow"].get("storage")
    if checkpoint is None or not isinstance(replay, dict) or "written" not in replay:
        raise ReverieError(
            "that run has no recording and no replay. Make one with `reverie eval RUN --record`"
        )
    return checkpoint


def _open_run(run: RunFolder, spec: Spec) -> tuple[str, Iterator[Mapping[str, Any]]]:
    if (recording := _recording_of(run)) is not None:
        return str(recording), _open_dataset(recording / "data", spec)
    checkpoint = _checkpoint_with_replay(run)
    replay = checkpoint["flow"]["storage"]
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
    # Whether each action lies within `action_bounds` is checked row by row.
    is_narrowed = (
        isinstance(actions, Box)
        and isinstance(own := spec.action_space, Box)
        and own.shape == actions.shape
        and own.low in actions
        and own.high in actions
    )
    if outline(actions, "action") != outline(spec.action_space, "action") and not is_narrowed:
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

"""Whether the run that a folder holds may go on with these settings, and its checkpoint if so."""

from typing import Any

from reverie.core.errors import ReverieError, warn
from reverie.core.protocols import State
from reverie.experiment.config_file import differences
from reverie.experiment.folder import RunFolder
from reverie.experiment.run_config import CHANGEABLE_ON_RESUME, MACHINE_SETTINGS, RunConfig

Settings = dict[str, Any]


def same_goal(before: Settings, after: Settings) -> bool:
    return all(before.get(name) == after.get(name) for name in ("steps", "seconds", "target_return"))


def check_same_run(folder: RunFolder, settings: Settings, may_differ: tuple[str, ...]) -> None:
    if changed := differences(folder.read_config(), settings, may_differ):
        raise ReverieError(
            f"{folder.path} holds a run with other settings: {'; '.join(changed)}. "
            "Name another out, or extend that run with `reverie resume` or reverie.resume()."
        )


def is_finished(folder: RunFolder, settings: Settings) -> bool:
    """Whether it has reached the goal of these settings already."""
    stored = folder.read_config()
    has_ended = folder.read_summary().get("status") == "finished" and folder.policy.is_file()
    if not has_ended or not same_goal(stored, settings):
        return False
    if changed := differences(stored, settings, MACHINE_SETTINGS):
        raise ReverieError(f"{folder.path} is finished, so this needs more steps: {'; '.join(changed)}.")
    return True


def load_checkpoint(
    folder: RunFolder, settings: Settings, may_differ: tuple[str, ...], config: RunConfig
) -> State | None:
    checkpoint = folder.load_checkpoint()
    if checkpoint is None:
        warn(f"{folder.path} has no checkpoint yet, so its run starts again from step 0.")
        return None
    if changed := differences(checkpoint["settings"], settings, (*CHANGEABLE_ON_RESUME, *may_differ)):
        raise ReverieError(
            f"{folder.config} was edited, and a resume cannot change this: {'; '.join(changed)}."
        )
    if not same_goal(checkpoint["settings"], settings):
        _check_new_goal(config, checkpoint["settings"], checkpoint["flow"]["status"])
    return checkpoint


def _check_new_goal(config: RunConfig, before: Settings, done: State) -> None:
    """Refuse a new goal that would silently come to nothing, because a limit is already spent."""
    for name, limit in {"steps": config.steps, "seconds": config.seconds}.items():
        if limit is None:
            continue
        if limit != before[name] and done[name] > limit:
            raise ReverieError(
                f"{name} is the run's new total, and it has already done {round(done[name], 1):,}."
            )
        if limit == before[name] and done[name] >= limit:
            raise ReverieError(
                f"The run has spent its {limit:,} {name}. To go on, also raise {name} or set it to none."
            )

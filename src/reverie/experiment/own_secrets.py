"""A policy file holds no secret. In its own run folder, it gets them back from `config.toml`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.core.errors import ReverieError, unknown
from reverie.core.sharing import is_hidden, shareable
from reverie.experiment import tensor_file
from reverie.experiment.config_file import flatten
from reverie.experiment.folder import RunFolder
from reverie.experiment.policy import TrainedPolicy
from reverie.experiment.policy_file import build_policy, find_policy
from reverie.experiment.run_config import RunConfig
from reverie.experiment.sb3.archive import is_archive
from reverie.experiment.sb3.importing import import_policy
from reverie.hub.entries import is_from_hub


def load_with_secrets(path: str | Path, parts: dict[str, Any], **options: Any) -> TrainedPolicy:
    """The options are those of `build_policy`."""
    file = find_policy(path)
    if is_archive(file):
        return _from_sb3(file, dict(parts), options.get("device", "cpu"))
    state = tensor_file.load(file, "policy")
    own = _settings_with_secrets(file)
    if own is None or state["settings"]["env"] != shareable(own)["env"]:
        return build_policy(file, state, parts, **options)
    settings = _restored(state["settings"], own)
    # Separate policies are all of one agent.
    one = next(iter(state["members"].values())) if "members" in state else state
    unneeded = set(one["training_parts"]) - set(options.get("also", ()))
    stored = flatten({name: state["settings"][name] for name in one["agent_options"]})
    restored = flatten(settings)
    of_parts = {
        name: restored[name]
        for name, value in stored.items()
        if is_hidden(value) and not is_hidden(restored[name]) and not unneeded & set(name.split("."))
    }
    policy = build_policy(file, state, of_parts | parts, **options)
    policy.settings = _restored(policy.settings, own)
    return policy


def _from_sb3(file: Path, given: dict[str, Any], device: Any) -> TrainedPolicy:
    vec_normalize = RunConfig.fields["vec_normalize"].validate(
        "vec_normalize", given.pop("vec_normalize", None)
    )
    env = given.pop("env", None)
    for name in given:
        raise unknown("option of a Stable-Baselines3 model:", name, ["env", "vec_normalize"])
    return import_policy(file, env, vec_normalize, device)


def _settings_with_secrets(file: Path) -> dict[str, Any] | None:
    """None unless the file is a run's own: a stranger's that was put beside it must not get them."""
    folder = RunFolder(file.parent)
    if is_from_hub(file) or file not in (folder.policy, folder.best):
        return None
    try:
        settings = folder.read_config()
    except ReverieError:
        # A policy needs no other file to act.
        return None
    return settings if is_hidden(shareable(settings)) else None


def _restored(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A setting comes back whole, and only if it agrees in all else, so a key goes to no other address."""
    shared = shareable(own)
    return {
        name: own[name] if name in own and shared[name] == each else each for name, each in stored.items()
    }


def load_other_policy(path: str) -> TrainedPolicy:
    return load_with_secrets(path, {})

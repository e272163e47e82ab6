"""`init_from`: which weights of a stored policy a new agent takes, and why it leaves the others."""

import re
from dataclasses import dataclass, field
from typing import Any, get_args

from gymnasium import Space
from torch import Tensor

from reverie.agents.base import Agent
from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.space_format import rebuild
from reverie.experiment import tensor_file
from reverie.experiment.config_file import differences, flatten
from reverie.experiment.policy_file import find_policy, fitting
from reverie.experiment.run_config import InitPart
from reverie.experiment.sb3.archive import is_archive
from reverie.experiment.sb3.importing import import_policy
from reverie.nets.normalizers import Normalizer, Rewards
from reverie.nets.policy_state import Roles, load_policy_state_dict, policy_state_dict, roles_of

Weights = dict[str, Any]
# They change what the same weights compute.
SILENT_SETTINGS = {
    "encoder": ("image_layout",),
    "policy": ("image_layout", "activation", "v_min", "v_max"),
    "critic": ("layer_norm", "value_knee", "value_codec"),
    "model": ("model.activation",),
}
# They are worth naming when weights do not fit.
SHAPING_SETTINGS = (
    *("agent", "env", "frame_stack", "hidden", "encoder", "network", "distribution", "shared_encoder"),
    *("normalize_obs", "center_images", "actor_trunk", "dueling", "noisy", "categorical", "atoms"),
    *("learner", "model", "memory", "action_history", "critic_only"),
)
CRITICS_INPUTS = "critic_inputs."
# Without it, images are divided by their bound.
MAY_BE_ABSENT = "brightness.divisor"
# What one of two agents may have beside the weights that they share.
EXTRAS = ("state_value.", "multiplier.", "budget.", "caution.")
# They only give some weights their first values. Where one was changed, those are not loaded.
STARTING_VALUES = {"distribution.log_std": "log_std", "noise_scale": "_noise"}


@dataclass
class Transfer:
    loaded: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    """Each part that was not loaded, with the reason."""
    has_mismatch: bool = False

    @property
    def reasons(self) -> str:
        return "".join(f" Left the {part}: {reason}." for part, reason in self.left.items())


def start_from(
    source: str,
    wanted: tuple[str, ...],
    agent: Agent,
    settings: dict[str, Any],
    role: str | None = None,
    vec_normalize: Any = None,
) -> Transfer:
    """Load the `wanted` parts, or else all that fit. It imports nothing that the file names."""
    file = find_policy(source)
    if is_archive(file):
        stored = import_policy(file, agent.spec, vec_normalize).as_stored()
    else:
        stored = tensor_file.load(file, "policy")
    if "members" in stored:
        if role not in stored["members"]:
            roles = ", ".join(stored["members"])
            raise ReverieError(f"init_from has separate policies, for {roles}. It needs a run with the same.")
        stored = stored["members"][role]
    state = policy_state_dict(agent)
    theirs = _Side(
        stored["weights"], stored["roles"], stored["settings"], rebuild(stored["spec"]["observation_space"])
    )
    ours = _Side(state, roles_of(agent), settings, agent.spec.observation_space)
    transfer = Transfer()
    taken: Weights = {}
    for part in get_args(InitPart):
        needed = ours.part(part)
        if part not in wanted and not ours.has(part):
            continue
        offered = theirs.encoder_as(ours.encoders) if part == "encoder" else theirs.part(part)
        if reason := _objection(part, wanted, theirs, transfer.loaded):
            transfer.left[part] = reason
        elif reason := _mismatch(part, offered, needed, theirs, ours):
            if wanted:
                raise ReverieError(f"init_from cannot load the {part} of {source}: {reason}.")
            transfer.left[part] = reason
            transfer.has_mismatch |= theirs.has(part)
        else:
            taken |= {name: offered[name] for name in needed if name in offered}
            transfer.loaded.append(part)
    if not transfer.loaded:
        raise ReverieError(f"init_from can load nothing from {source}.{transfer.reasons}")
    if "policy" in transfer.loaded:
        # A policy brings its own encoder.
        transfer.left.pop("encoder", None)
    changed = tuple(end for name, end in STARTING_VALUES.items() if ours.differs_from(theirs, (name,)))
    taken = {ours.names[name]: value for name, value in taken.items() if not name.endswith(changed)}
    with fitting(file):
        load_policy_state_dict(agent, state | taken)
    for module in agent.modules():
        if isinstance(module, Normalizer | Rewards):
            module.trust_statistics()
    return transfer


class _Side:
    """An agent's weights and settings, with those of Dyna's learner as if they were its own."""

    def __init__(self, state: Weights, roles: Roles, settings: dict[str, Any], space: Space) -> None:
        self.settings = flatten(settings) | flatten(settings.get("learner", {}))
        hidden = self.settings.get("critic_only") or ()
        paths = [path for path, _ in spaces.leaves(space)]
        self.hides_keys = bool(hidden)
        self.read_paths = [path for path in paths if not set(path[:1]) & set(hidden)]
        """The leaves of the observation that the policy reads."""
        self.names = {self._as_policy_has_it(name.removeprefix("learner."), paths): name for name in state}
        self.roles = {
            role: [path.removeprefix("learner.") for path in paths] for role, paths in roles.items()
        }
        self.weights = {short: state[name] for short, name in self.names.items() if self._is_weight(short)}
        encoders = {
            self._owner(name, "encoder"): None for name in self.weights if not self._owner(name, "model")
        }
        self.encoders = [f"{path}." for path in encoders if path]
        """The prefixes of those that have weights."""
        self._acting_encoder = min(
            self.encoders, key=lambda path: bool(self._owner(path, "critic")), default="encoder."
        )
        self._has_critic = any(self._owner(name, "critic") for name in self.weights)

    def part(self, part: str) -> Weights:
        return {name: value for name, value in self.weights.items() if part in self._parts_of(name)}

    def has(self, part: str) -> bool:
        return any(not name.startswith(("inputs.", "rewards.")) for name in self.part(part))

    def encoder_as(self, prefixes: list[str]) -> Weights:
        """The encoder that acts, under each of these prefixes."""
        offered = {name: value for name, value in self.weights.items() if name.startswith("inputs.")}
        for name, value in self.weights.items():
            if name.startswith(self._acting_encoder):
                offered |= {prefix + name.removeprefix(self._acting_encoder): value for prefix in prefixes}
        return offered

    def differs_from(self, before: "_Side", names: tuple[str, ...]) -> list[str]:
        prefixes = tuple(f"{name}." for name in names)
        shared = [name for name in before.settings if name in self.settings]
        chosen = {name: before.settings[name] for name in shared if f"{name}.".startswith(prefixes)}
        return differences(chosen, {name: self.settings[name] for name in chosen}, ())

    def _as_policy_has_it(self, name: str, paths: list[spaces.Path]) -> str:
        """The name that a weight would have if the observation lacked the keys of `critic_only`."""
        if not self.hides_keys:
            return name
        if match := re.match(r"inputs\.converters\.(\d+)(.*)", name):
            path = paths[int(match[1])]
            if path not in self.read_paths:
                return f"{CRITICS_INPUTS}{'.'.join(path)}{match[2]}"
            return f"inputs.converters.{self.read_paths.index(path)}{match[2]}"
        return name.replace(".selected.", ".")

    def _owner(self, name: str, role: str) -> str:
        """The outermost attribute with this role that holds the weight, or nothing."""
        paths = [path for path in self.roles.get(role, []) if f"{name}.".startswith(f"{path}.")]
        return min(paths, key=len, default="")

    def _is_weight(self, name: str) -> bool:
        """A model comes whole. Of the rest, rates, counters and the like stay behind."""
        stays = self._owner(name, "setting") or name.endswith("_extra_state")
        return bool(self._owner(name, "model")) or not stays

    def _parts_of(self, name: str) -> set[str]:
        if self._owner(name, "model"):
            return {"model"}
        if name.startswith(CRITICS_INPUTS):
            return {"critic"}
        if name.startswith("rewards."):
            # Values are in the units of the scaled rewards.
            return {"critic" if self._has_critic else "policy"}
        if name.startswith(("inputs.", self._acting_encoder)):
            return {"encoder", "policy"}
        parts = {"critic" if self._owner(name, "critic") else "policy"}
        return parts | {"encoder"} if self._owner(name, "encoder") else parts


def _objection(part: str, wanted: tuple[str, ...], theirs: _Side, loaded: list[str]) -> str | None:
    if wanted and part not in wanted:
        return "init_parts does not name it"
    if part == "critic" and "policy" not in loaded:
        if wanted:
            raise ReverieError("init_parts names the critic, which is of no use without its policy.")
        return "it values another policy"
    if part == "critic" and not wanted and theirs.settings.get("reward_free"):
        return "that run was reward-free, so it values only the bonus"
    return None


def _mismatch(part: str, offered: Weights, needed: Weights, theirs: _Side, ours: _Side) -> str | None:
    for side, whose in ((ours, "this agent"), (theirs, "that run")):
        if not side.has(part):
            return f"{whose} has no {part} with weights"
    if (ours.hides_keys or theirs.hides_keys) and part != "model" and ours.read_paths != theirs.read_paths:
        return "with critic_only, that policy read other keys of the observation"
    if changed := ours.differs_from(theirs, SILENT_SETTINGS[part]):
        return "; ".join(changed)
    for name in needed | offered:
        there, here = _shape(offered.get(name)), _shape(needed.get(name))
        if name.startswith(EXTRAS) and "absent" in (there, here):
            continue
        if there != here and not name.startswith("rewards.") and not name.endswith(MAY_BE_ABSENT):
            causes = "; ".join(ours.differs_from(theirs, SHAPING_SETTINGS))
            return f"{name} is {there} there and {here} here" + f" ({causes})" * bool(causes)
    return None


def _shape(value: Any) -> str:
    if value is None:
        return "absent"
    return str(list(value.shape)) if isinstance(value, Tensor) else "present"

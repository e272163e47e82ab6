"""From a Stable-Baselines3 file to a policy, with the statistics of its `VecNormalize`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box

from reverie.core import spaces
from reverie.core.devices import resolve_device
from reverie.core.errors import ReverieError, first_line, warn
from reverie.core.options import Options
from reverie.core.protocols import State
from reverie.core.records import Spec
from reverie.core.space_format import outline
from reverie.core.tree import Tree
from reverie.experiment.config_file import storable
from reverie.experiment.policy import TrainedPolicy
from reverie.experiment.policy_file import policy_state
from reverie.experiment.recipe import make_agent
from reverie.experiment.sb3.archive import Archive, UnreadableSpace, read_archive
from reverie.experiment.sb3.options import (
    ON_POLICY,
    check_leaves,
    is_image,
    learning_options,
    network_options,
    unreadable_options,
)
from reverie.experiment.sb3.weights import Weights
from reverie.nets import features
from reverie.nets.normalizers import OBSERVATION_LIMIT

# Their scale is of a standard deviation and ours of a root mean square. So many rewards keep it as it is.
SETTLED = 10**12


class ImportedPolicy(TrainedPolicy):
    """As Stable-Baselines3's `predict` does, it takes an image with its channels first or last."""

    has_critic: bool

    def as_stored(self) -> State:
        """What `init_from` reads of a policy file. The weights suit either layout of an image."""
        settings = {name: value for name, value in self.settings.items() if name != "image_layout"}
        state = policy_state(self.agent, settings, 0)
        critics = () if self.has_critic else tuple(f"{path}." for path in state["roles"].get("critic", ()))
        state["weights"] = {
            name: value for name, value in state["weights"].items() if not name.startswith(critics)
        }
        return state

    def _as_batch(self, obs: Any, frames: bool = False) -> tuple[Tree, bool]:
        space = self._given_space
        arrays = spaces.map_space(_in_layout_of, space, spaces.to_arrays(space, obs))
        return super()._as_batch(arrays, frames)


def _in_layout_of(leaf: Space, array: np.ndarray) -> np.ndarray:
    if is_image(leaf) and array.ndim >= 3 and array.shape[-3:] != leaf.shape:
        for moved in (np.moveaxis(array, -1, -3), np.moveaxis(array, -3, -1)):
            if moved.shape[-3:] == leaf.shape:
                return moved
    return array


def import_policy(
    path: Path, env: Spec | None = None, vec_normalize: Any = None, device: Any = "cpu"
) -> ImportedPolicy:
    """With an `env`, the policy takes that one's observations."""
    with _opened(path, vec_normalize) as archive:
        return _imported(archive, env, vec_normalize, resolve_device(device))


def inherited_options(path: Path, vec_normalize: Any, agent: str, config: Options) -> dict[str, Any]:
    """For `init_from`: those of its networks and, for the same algorithm, its other settings."""
    with _opened(path, vec_normalize) as archive:
        options = network_options(archive, vec_normalize)
        if (agent in ON_POLICY) != (archive.agent in ON_POLICY) or "dqn" in {agent} ^ {archive.agent}:
            del options["network"]
        left = unreadable_options(archive) if agent == archive.agent else []
        options |= learning_options(archive) if agent == archive.agent else {}
    usable = {}
    for name, value in options.items():
        try:
            if name in config.fields:
                config.fields[name].validate(name, value)
            if name in (*config.fields, "num_envs"):
                usable[name] = value
        except ReverieError:
            left.append(f"{name}={value}")
    if left:
        warn(f"These settings of {path} cannot be taken over, so set ours yourself: {', '.join(left)}.")
    return usable


@contextmanager
def _opened(path: Path, vec_normalize: Any) -> Iterator[Archive]:
    archive = read_archive(path)
    try:
        _check_vec_normalize(archive, vec_normalize)
        yield archive
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise archive.refusal(
            f"it is not laid out as its standard policies are ({first_line(error)})"
        ) from error


def _imported(archive: Archive, env: Spec | None, vec_normalize: Any, device: torch.device) -> ImportedPolicy:
    name = archive.agent
    stored, spec = _spaces(archive, env)
    leaves = [leaf for _, leaf in spaces.leaves(spec.observation_space)]
    for leaf in (*leaves, spec.action_space):
        if np.any(getattr(leaf, "start", 0)):
            raise archive.refusal(f"it ignores the start of {leaf}")
    check_leaves(
        archive, spec.observation_space, [features.is_image(leaf, spec.frame_stack) for leaf in leaves]
    )
    agent = make_agent(name, spec, precision="fp32", **network_options(archive, vec_normalize))
    has_critic = Weights(archive, agent, stored).write()
    if vec_normalize:
        _take_statistics(archive, agent, vec_normalize)
    agent.spec = replace(agent.spec, device=device)
    settings = storable({"agent": name, "flow": {"name": "auto"}, **agent.config.record()})
    policy = ImportedPolicy(agent.to(device), settings)
    policy.has_critic = has_critic
    return policy


def _spaces(archive: Archive, env: Spec | None) -> tuple[Space, Spec]:
    """The file's own observation space, and the policy's spec."""
    found = {}
    for role in ("observation", "action"):
        try:
            found[role] = archive.space(role)
        except UnreadableSpace as error:
            if env is None:
                raise ReverieError(
                    f"The {role} space of {archive.path}, a {error}, cannot be read. Pass env=."
                ) from None
            found[role] = getattr(env, f"{role}_space")
    if env is None:
        return found["observation"], Spec(
            observation_space=found["observation"], action_space=found["action"]
        )
    offered = {"observation": _layouts(env.observation_space), "action": outline(env.action_space, "action")}
    wanted = {"observation": _layouts(found["observation"]), "action": outline(found["action"], "action")}
    for role in wanted:
        if wanted[role] != offered[role]:
            raise ReverieError(
                f"{archive.path} has the {role} space {found[role]}, "
                f"but the env has {getattr(env, f'{role}_space')}. "
                "Give the env the wrappers that it was trained with."
            )
    return found["observation"], Spec(
        observation_space=env.observation_space,
        action_space=env.action_space,
        frame_stack=env.frame_stack,
        frame_padding=env.frame_padding,
    )


def _layouts(space: Space) -> list[Any]:
    """Each leaf's shape. It saves images with their channels first, whatever the env gave."""
    shapes = []
    for path, leaf in spaces.leaves(space):
        shape = spaces.shape_of(leaf)
        is_last = is_image(leaf) and np.argmin(shape) != 0
        shapes.append(
            (path, (shape[2], *shape[:2]) if is_last else shape)
            if isinstance(leaf, Box)
            else outline(leaf, "observation")
        )
    return shapes


def vec_normalize_in(env: Any) -> Any:
    """The one among the wrappers of a Stable-Baselines3 vector env, if any."""
    while env is not None and not hasattr(type(env), "normalize_obs"):
        env = vars(env).get("venv") if hasattr(env, "step_async") else None
    return env


def _check_vec_normalize(archive: Archive, vec_normalize: Any) -> None:
    """Without its statistics a policy would act on, and badly."""
    if vec_normalize and not hasattr(vec_normalize, "ret_rms"):
        raise ReverieError(
            f"vec_normalize is a live VecNormalize, not {vec_normalize!r:.80}. "
            "Its file is a pickle, so load that yourself, if you trust it: VecNormalize.load(path, venv)."
        )
    # Off-policy algorithms keep that observation with or without one.
    is_shown = archive.agent in ON_POLICY and archive.data.get("_last_original_obs") is not None
    folder = archive.path.parent
    beside = [
        each
        for each in (*folder.glob("*.pkl"), *folder.glob("*/vecnormalize.pkl"))
        if "norm" in each.name.lower()
    ]
    if vec_normalize is None and (is_shown or (beside and archive.agent not in ON_POLICY)):
        how = "was trained with" if is_shown else f"lies beside {beside[0].name}, so it may need"
        raise ReverieError(
            f"{archive.path} {how} VecNormalize, whose statistics it lacks. Pass the live object from "
            "Python, as vec_normalize=, or false if its observations were not normalised."
        )


@torch.no_grad()
def _take_statistics(archive: Archive, agent: Any, source: Any) -> None:
    if source.norm_reward:
        agent.rewards.mean_square.fill_(float(source.ret_rms.var) + source.epsilon)
        agent.rewards.scale.copy_(agent.rewards.mean_square.rsqrt())
        agent.rewards.count.fill_(SETTLED)
    if not source.norm_obs:
        return
    if source.clip_obs != OBSERVATION_LIMIT:
        raise archive.refusal(
            f"its VecNormalize has a clip_obs of {source.clip_obs:g}, and ours is {OBSERVATION_LIMIT:g}"
        )
    theirs = (
        {(key,): each for key, each in source.obs_rms.items()}
        if isinstance(source.obs_rms, dict)
        else {(): source.obs_rms}
    )
    pairs = zip(agent.inputs.paths, agent.inputs.converters, strict=True)
    ours = {path: each.normalizer for path, each in pairs if getattr(each, "normalizer", None) is not None}
    if theirs.keys() != ours.keys():
        raise archive.refusal("its VecNormalize does not normalise exactly the Boxes that are no images")
    for path, normalizer in ours.items():
        mean, variance = (torch.as_tensor(each).flatten() for each in (theirs[path].mean, theirs[path].var))
        if mean.shape != normalizer.mean.shape:
            raise archive.refusal(
                f"it reads {len(normalizer.mean)} numbers and its VecNormalize {len(mean)}, so that is of "
                "another env, or lies inside a VecFrameStack"
            )
        normalizer.mean.copy_(mean)
        normalizer.variance.copy_(variance + source.epsilon)
        normalizer.scale.copy_((variance + source.epsilon).rsqrt())
        normalizer.count.fill_(round(theirs[path].count))

"""Random play that looks for the faults which training would swallow silently."""

import copy
import traceback
from typing import Any, Protocol

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.finite import find_non_finite
from reverie.core.masks import mask_of
from reverie.core.protocols import Env
from reverie.core.seeding import child_seed, forked
from reverie.envs.gym_slots import GymSlots
from reverie.envs.wrappers import can_restore
from reverie.nets.random_policy import RandomPolicy

REPEATED_STEPS = 200


class Findings(Protocol):
    facts: list[str]
    errors: list[str]
    warnings: list[str]


def describe_exception(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{place.name} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})"


def probe_gymnasium(env: gymnasium.Env, steps: int, seed: int, found: Findings) -> None:
    slots = GymSlots([_Inspected(env, found)], torch.device("cpu"))
    history = probe_batched(slots, steps, seed, found)
    if found.errors:
        return
    repeated = _play(slots, min(steps, REPEATED_STEPS), seed, found)
    if not all(data_equivalence(a, b, exact=True) for a, b in zip(history, repeated, strict=False)):
        found.warnings.append(
            "The same seed and actions gave other results, so runs cannot be repeated or resumed exactly. "
            "Call super().reset(seed=seed), draw only from self.np_random, and keep no state across episodes."
        )


def probe_batched(env: Env, steps: int, seed: int, found: Findings) -> list[Any]:
    """Returns the first steps, as arrays."""
    tally = _Tally()
    history = _play(env, steps, seed, found, tally)
    found.facts.append(f"{tally.decisions:,} random steps ended {tally.endings:,} episodes.")
    if not tally.decisions:
        found.errors.append(f"No slot gave the result of a decision in {steps:,} ticks.")
        return history
    if not tally.endings and (env.spec.max_episode_steps or steps + 1) > steps:
        found.warnings.append(
            f"No episode ended in {steps:,} steps. If none ever does, set max_episode_steps."
        )
    if not tally.rewarded:
        found.warnings.append("Every reward was 0. An agent learns nothing until it finds one that is not.")
    if not tally.moved:
        found.warnings.append("The observation never changed.")
    if not can_restore(env):
        found.facts.append("It has no state_dict, so a resumed run starts new episodes.")
    return history


class _Tally:
    decisions = 0
    endings = 0
    rewarded = False
    moved = False
    _first_seen: list[np.ndarray] | None = None

    def look_at(self, leaves: list[np.ndarray]) -> None:
        """Compare the ready slots' observations with the first one that any slot showed."""
        if not len(leaves[0]):
            return
        if self._first_seen is None:
            self._first_seen = [rows[0] for rows in leaves]
        self.moved |= any((rows != seen).any() for rows, seen in zip(leaves, self._first_seen, strict=True))


def _play(env: Env, ticks: int, seed: int, found: Findings, tally: _Tally | None = None) -> list[Any]:
    tally = tally or _Tally()
    spec = env.spec
    actions = copy.deepcopy(batch_space(spec.action_space, spec.num_envs))
    actions.seed(seed)
    history = []
    step = env.reset(seed)
    for tick in range(ticks + 1):
        step = tree.map_leaves(lambda leaf: leaf.cpu().clone(), step)
        ready = step.ready
        shown = tree.take(
            {"observation": step.obs, "reward": step.reward, "cont": step.cont}, ready.nonzero().squeeze(1)
        )
        if fault := find_non_finite(shown, ""):
            raise ReverieError(f"The {fault[0]} held {fault[2]} after {tick} steps.")
        arrays = [leaf.numpy() for _, leaf in tree.named_leaves(shown["observation"])]
        if tick <= REPEATED_STEPS:
            history.append((arrays, shown["reward"].numpy(), step.last.numpy()))
        tally.decisions += int((ready & ~step.first).sum())
        tally.endings += int((ready & step.last).sum())
        tally.rewarded |= bool(shown["reward"].any())
        tally.look_at(arrays)
        if tick < ticks and mask_of(step) is not None:
            with forked(spec.device, child_seed(seed, tick)):
                decision, _ = RandomPolicy(spec).act(step, {}, explore=True)
            step = env.step(decision.action)
        elif tick < ticks:
            action = spaces.to_arrays(spec.action_space, actions.sample(), "action")
            step = env.step(
                spaces.map_space(lambda _, each: torch.from_numpy(each), spec.action_space, action)
            )
    return history


class _Inspected(gymnasium.Wrapper):
    """Looks at a Gymnasium env's results before they are converted."""

    def __init__(self, env: gymnasium.Env, found: Findings) -> None:
        super().__init__(env)
        self.found = found
        self._reported: set[spaces.Path] = set()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
            self._inspect(result[0])
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if isinstance(result, tuple) and len(result) == 5:
            self._inspect(result[0])
            if not all(isinstance(flag, bool | np.bool_) for flag in result[2:4]):
                self.found.warnings.append("terminated and truncated should be True or False.")
            if not isinstance(result[4], dict):
                raise ReverieError(f"step's info must be a dict, not a {type(result[4]).__name__}.")
        return result

    def _inspect(self, obs: Any) -> None:
        if obs is None:
            return
        arrays = spaces.to_arrays(self.observation_space, obs)
        for path, leaf in spaces.leaves(self.observation_space):
            value = spaces.at(arrays, path)
            if not isinstance(leaf, Box) or value.shape != leaf.shape or path in self._reported:
                continue
            outside = (value < leaf.low.astype(value.dtype)) | (value > leaf.high.astype(value.dtype))
            if outside.any():
                self._reported.add(path)
                name = spaces.label("The observation", path)
                self.found.errors.append(
                    f"{name} holds {value[outside].flat[0]}, outside the bounds of {leaf}."
                )

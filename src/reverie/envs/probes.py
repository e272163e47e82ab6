"""Random play that looks for the faults which training would swallow silently."""

import warnings
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError, ReverieWarning
from reverie.core.finite import find_non_finite
from reverie.core.masks import Choices, mask_of
from reverie.core.protocols import Env, State
from reverie.core.seeding import child_seed, forked
from reverie.envs.wrappers import can_restore, count_faults
from reverie.nets.random_policy import RandomPolicy

REPEATED_STEPS = 200


class Findings(Protocol):
    facts: list[str]
    errors: list[str]
    warnings: list[str]


def check_repeats(env: Env, history: list[Any], seed: int, found: Findings) -> None:
    repeated = _play(env, len(history) - 1, seed)
    if not data_equivalence(history, repeated, exact=True):
        found.warnings.append(
            "The same seed and actions gave other results, so runs cannot be repeated. Call "
            "super().reset(seed=seed), and draw from self.np_random. Only the first reset gets a seed."
        )


def check_resumes(env: Any, state: State, found: Findings) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ReverieWarning)
        env.load_state_dict(state)
    found.warnings += [
        f"A resume would say: {each.message}" for each in caught if each.category is ReverieWarning
    ]


def play_at_random(env: Env, steps: int, seed: int, found: Findings) -> list[Any]:
    """Returns the first steps, as arrays."""
    tally = _Tally()
    history = _play(env, steps, seed, tally)
    found.facts.append(f"{tally.decisions:,} random steps ended {tally.endings:,} episodes.")
    if not tally.decisions:
        found.errors.append(f"No slot gave the result of a decision in {steps:,} ticks.")
        return history
    if not tally.endings and (faults := count_faults(env)) > 1:
        found.errors.append(f"The env failed {faults:,} times, and ended no episode in good order.")
    elif not tally.endings and (env.spec.max_episode_steps or steps + 1) > steps:
        found.warnings.append(
            f"No episode ended in {steps:,} steps. If none ever does, set max_episode_steps."
        )
    if not tally.rewarded:
        found.warnings.append("Every reward was 0. An agent learns nothing until it finds one that is not.")
    if not tally.moved:
        found.warnings.append("The observation never changed.")
    found.warnings += tally.out_of_bounds.values()
    if not can_restore(env):
        found.facts.append("It has no state_dict, so a resumed run starts new episodes.")
    return history


class _Tally:
    decisions = 0
    endings = 0
    rewarded = False
    moved = False
    _first_seen: list[np.ndarray] | None = None

    def __init__(self) -> None:
        self.out_of_bounds: dict[spaces.Path, str] = {}

    def check_bounds(self, space: Any, obs: Any) -> None:
        for path, leaf in spaces.leaves(space):
            if not isinstance(leaf, Box) or path in self.out_of_bounds:
                continue
            values = spaces.at(obs, path).numpy()
            with np.errstate(over="ignore"):
                outside = (values < leaf.low.astype(values.dtype)) | (values > leaf.high.astype(values.dtype))
            if outside.any():
                self.out_of_bounds[path] = (
                    f"{spaces.label('The observation', path)} holds {values[outside].flat[0]:.6g}, outside "
                    f"the bounds of {leaf}. Training takes it as it is."
                )

    def look_at(self, leaves: list[np.ndarray]) -> None:
        """Compare the ready slots' observations with the first one that any slot showed."""
        if not len(leaves[0]):
            return
        if self._first_seen is None:
            self._first_seen = [rows[0] for rows in leaves]
        self.moved |= any((rows != seen).any() for rows, seen in zip(leaves, self._first_seen, strict=True))


def _play(env: Env, ticks: int, seed: int, tally: _Tally | None = None) -> list[Any]:
    tally = tally or _Tally()
    spec = env.spec
    # Gymnasium's own draws overflow on the widest bounds.
    policy = RandomPolicy(spec)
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
        if (mask := mask_of(step)) is not None and (choices := Choices(spec.action_space)).width:
            choices.checked(mask, ready & ~step.last)
        tally.look_at(arrays)
        tally.check_bounds(spec.observation_space, shown["observation"])
        if tick < ticks:
            with forked(spec.device, child_seed(seed, tick)):
                decision, _ = policy.act(step, {}, explore=True)
            step = env.step(decision.action)
    return history

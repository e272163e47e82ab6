"""Whoever plays the seats that are not the learner's: random play, a function, or a trained policy."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.core import action_history, masks, players, spaces, tree
from reverie.core.errors import ReverieError, nearest
from reverie.core.graphs import EAGER, Graphs
from reverie.core.imports import import_object, is_built_in, is_placeholder, name_of
from reverie.core.options import Option
from reverie.core.protocols import Policy
from reverie.core.records import Decision, Spec, Step, step_of
from reverie.core.space_format import check_fit
from reverie.core.tree import Tree
from reverie.envs.faults import describe_exception
from reverie.envs.wrappers import push_frame
from reverie.nets.actions import PastActions
from reverie.nets.function_policy import FunctionPolicy
from reverie.nets.random_policy import RandomPolicy

RANDOM, LEAGUE, AUTO = "random", "league", "auto"
# Paths and addresses may hold a colon too.
FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")
LoadPolicy = Callable[[str], Any]


class OpponentOption(Option):
    """A word, a run or policy file, `module:function`, a function or a policy."""

    def validate(self, name: str, value: Any) -> Any:
        value = getattr(value, "path", value)
        if is_placeholder(value):
            raise ReverieError(f"The {name} was the Python {value}. Pass it again from Python, as {name}=.")
        if isinstance(value, str | os.PathLike):
            return _as_named(name, str(value))
        if value is not None and not callable(value) and not isinstance(value, Policy):
            raise ReverieError(f"{name} must be random, a run, a policy file or a function, not {value!r}.")
        return value

    def record(self, value: Any) -> str:
        return "none" if value is None else name_of(value)


def _as_named(option: str, text: str) -> str | None:
    word = text.strip().lower()
    if word in ("none", RANDOM, LEAGUE, AUTO):
        return None if word == "none" else word
    if not word:
        raise ReverieError(f"{option} is empty. Name random, a run, a policy file or a function.")
    return text


def names_file(value: Any) -> bool:
    is_word = value in ("none", RANDOM, LEAGUE, AUTO)
    return isinstance(value, str) and not (is_word or names_function(value) or is_placeholder(value))


def names_function(value: Any) -> bool:
    return isinstance(value, str) and FUNCTION_NAME.fullmatch(value) is not None


class OwnView:
    """Plays a trained policy from an env's own observations: it adds the agent's id, frames and actions."""

    def __init__(self, policy: Policy, trained: Spec, seats: Tensor) -> None:
        self.policy = policy
        self.trained = trained
        self.seats = seats
        self._past = PastActions(trained.action_space, trained.action_history).to(trained.device)

    def initial(self, n: int) -> Tree:
        spec = self.trained
        carry = {"policy": self.policy.initial(n)}
        if spec.frame_stack > 1:
            carry["stack"] = spaces.blank(players.as_given(spec).observation_space, n, spec.device)
        if spec.action_history:
            carry["history"] = self._past.blank(n)
        return carry

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        spec, obs, carry = self.trained, step.obs, dict(carry)
        if "stack" in carry:
            obs = carry["stack"] = push_frame(carry["stack"], obs, step.first, spec.frame_padding)
        history = self._past.cleared(carry["history"], step.first) if "history" in carry else None
        obs = action_history.join(spec, players.as_acting(spec, obs, self.seats), history)
        decision, carry["policy"] = self.policy.act(replace(step, obs=obs), carry["policy"], explore=explore)
        if history is not None:
            carry["history"] = self._past.pushed(history, decision.action)
        return Decision(decision.action), carry


class Guarded:
    """Names a user's policy if it raises an error, or makes a move that the mask forbids."""

    def __init__(self, policy: Policy, spec: Spec, name: str) -> None:
        self.policy = policy
        self.action_space = spec.action_space
        self.name = name

    def initial(self, n: int) -> Tree:
        return self.policy.initial(n)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        try:
            decision, carry = self.policy.act(step, carry, explore=explore)
        except ReverieError:
            raise
        except Exception as error:
            raise ReverieError(f"{self.name} failed: {describe_exception(error)}.") from error
        is_wanted = step.ready & ~step.last
        for slot in (is_wanted & ~tree.flatten_rows(decision.action).isfinite().all(1)).nonzero()[:1]:
            raise ReverieError(f"{self.name} chose {self._move(decision, int(slot))}, which is not finite.")
        if (mask := masks.mask_of(step)) is not None:
            for slot in (is_wanted & ~masks.allows(self.action_space, mask, decision.action)).nonzero()[:1]:
                raise ReverieError(
                    f"{self.name} made the illegal move {self._move(decision, int(slot))}. "
                    f"The action mask was {mask[int(slot)].int().tolist()}."
                )
        return decision, carry

    def _move(self, decision: Decision, slot: int) -> Any:
        return tree.map_leaves(lambda leaf: leaf[slot].tolist(), decision.action)


def loaded(given: Any, load_policy: LoadPolicy | None, name: str) -> Any:
    """A player as a user names it, as `RANDOM`, a function or a policy."""
    chosen = OpponentOption(None).validate(name, given)
    if names_function(chosen):
        chosen = import_object(chosen)
    elif names_file(chosen) and load_policy is not None:
        try:
            chosen = load_policy(chosen)
        except ReverieError as error:
            word = nearest(chosen, [RANDOM, LEAGUE])
            hint = "" if word is None else f" Did you mean {word}?"
            raise ReverieError(f"{name} cannot be loaded. {error}{hint}") from error
    if not (chosen == RANDOM or callable(chosen) or isinstance(chosen, Policy)):
        raise ReverieError(f"{name} must be random, a run, a policy file or a function, not {given!r}.")
    return chosen


def policy_for(given: Any, spec: Spec, name: str) -> Policy:
    """What plays the own observations of `spec`'s slots, for a player that is `loaded`."""
    if given == RANDOM:
        return RandomPolicy(spec)
    if not isinstance(given, Policy):
        return Guarded(FunctionPolicy(given, spec, name), spec, name)
    trained: Any = getattr(given, "spec", None)
    if not is_built_in(type(given)) or not hasattr(given, "agent"):
        return Guarded(given, spec, name)
    check_can_play(trained, spec, name)
    view = OwnView(given, trained, players.seats_of(spec).to(trained.device))
    return view if is_built_in(type(given.agent)) else Guarded(view, spec, name)


def check_can_play(trained: Spec, spec: Spec, name: str) -> None:
    if trained.has_separate_policies:
        raise ReverieError(f"{name} has a policy for each agent. Only one that all agents share can play.")
    if players.AGENT_ID in trained.added_keys and trained.players != spec.players:
        raise ReverieError(f"{name} knows the players {trained.players}, but the env has {spec.players}.")
    seen = spec.observation_space
    if trained.frame_stack > 1:
        seen = spaces.stacked(seen, trained.frame_stack)
    try:
        check_fit(players.as_given(trained), replace(spec, observation_space=seen), "the env")
    except ReverieError as error:
        raise ReverieError(f"{name} cannot play here. {error}") from None


class Opponent:
    """A policy with its memory for each of an env's slots. It acts where it is asked to."""

    def __init__(self, policy: Policy, spec: Spec, *, explore: bool = True) -> None:
        self.policy = policy
        self.explore = explore
        self._device = policy.trained.device if isinstance(policy, OwnView) else spec.device
        self._graphs = EAGER if isinstance(policy, Guarded) else Graphs(self._device, capture=None)
        self._blank_obs = spaces.blank(spec.observation_space, spec.num_envs, self._device)
        self.carry = tree.clone(tree.to_device(policy.initial(spec.num_envs), self._device))

    @torch.no_grad()
    def decide(self, step: Step, wanted: Tensor, actions: Tree) -> Tree:
        """`actions`, with its own in the `wanted` slots."""
        mask = masks.mask_of(step)
        given = (step.obs, step.first, wanted, {} if mask is None else {masks.KEY: mask}, actions)
        if self._device == wanted.device:
            return self._graphs.call(self._decide, *given)
        return tree.to_device(
            self._graphs.call(self._decide, *tree.to_device(given, self._device)), wanted.device
        )

    def _decide(
        self, obs: Tree, first: Tensor, wanted: Tensor, info: dict[str, Tensor], actions: Tree
    ) -> Tree:
        # What the other slots show may be anything.
        info = {key: (mask != 0) | ~wanted.unsqueeze(1) for key, mask in info.items()}
        step = replace(step_of(tree.select(wanted, obs, self._blank_obs), first, info), ready=wanted)
        decision, carry = self.policy.act(step, self.carry, explore=self.explore)
        tree.overwrite(self.carry, tree.select(wanted, carry, self.carry))
        return tree.select(wanted, decision.action, actions)

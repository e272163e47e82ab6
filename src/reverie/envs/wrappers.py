"""Envs made from other envs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from reverie.core import action_history, spaces, tree
from reverie.core.devices import on_this_thread
from reverie.core.errors import ReverieError
from reverie.core.imports import is_built_in
from reverie.core.protocols import Env, State, Stateful
from reverie.core.records import Step
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.nets.actions import ACTION_SLACK, PastActions


class Wrapper:
    def __init__(self, env: Env) -> None:
        self.env: Any = env
        self.spec = env.spec

    def close(self) -> None:
        self.env.close()

    def state_dict(self) -> State:
        return {"env": self.env.state_dict() if can_restore(self.env) else None}

    def load_state_dict(self, state: State) -> None:
        if can_restore(self.env):
            self.env.load_state_dict(state["env"])


def share_status(env: Env, status: Status) -> None:
    """Show a run's counters to an env that has schedules, and so a method `follow`."""
    if isinstance(env, Wrapper):
        share_status(env.env, status)
    elif hasattr(env, "follow"):
        env.follow(status)


def layer_with(env: Any, name: str) -> Any:
    """The outermost of Reverie's layers of an env that has this attribute, or None."""
    if is_built_in(type(env)) and hasattr(env, name):
        return env
    return layer_with(env.env, name) if isinstance(env, Wrapper) else None


def count_faults(env: Env | None) -> int:
    layer = layer_with(env, "faults")
    return 0 if layer is None else int(layer.faults.count)


def own_state_of(env: Env | None) -> Any:
    """What a Gymnasium env keeps from one episode to the next, for where no episode is restored."""
    layer = layer_with(env, "own_state")
    return None if layer is None else layer.own_state()


def load_own_state(env: Env | None, state: Any, *, seeds_anew: bool = False) -> list[str]:
    """The next reset goes on from it. Returns the attributes that do not come back."""
    layer = layer_with(env, "own_state")
    return [] if layer is None or state is None else list(layer.load_own_state(state, seeds_anew))


def can_restore(env: Env) -> bool:
    return can_restore(env.env) if isinstance(env, Wrapper) else isinstance(env, Stateful)


def is_unrepeatable(env: Env) -> bool:
    """Whether it may be a real system, which no checkpoint can bring back."""
    layer = layer_with(env, "faults")
    return not can_restore(env) or (layer is not None and layer.faults.live)


def push_frame(stack: Tree, frame: Tree, first: Tensor, padding: str) -> Tree:
    """Drop each slot's oldest frame and add `frame`. Where `first` holds, padding replaces the past."""

    def push(frames: Tensor, newest: Tensor) -> Tensor:
        newest = newest.unsqueeze(1)
        filler = newest if padding == "repeat" else torch.zeros_like(newest)
        return torch.cat([torch.where(tree.per_row(first, frames), filler, frames[:, 1:]), newest], dim=1)

    return tree.map_leaves(push, stack, frame)


class FrameStack(Wrapper):
    """Shows each slot's last `depth` ready observations. An episode's first one pads the stack."""

    def __init__(self, env: Env, depth: int, padding: Literal["repeat", "zero"] = "repeat") -> None:
        super().__init__(env)
        if env.spec.action_history:
            raise ReverieError("frame_stack would stack the env's action history too. Give make_env both.")
        space = spaces.stacked(env.spec.observation_space, depth)
        self.spec = replace(env.spec, observation_space=space, frame_stack=depth, frame_padding=padding)
        self.stack = spaces.blank(space, env.spec.num_envs, env.spec.device)

    def reset(self, seed: int) -> Step:
        return self._stacked(self.env.reset(seed))

    def step(self, action: Tree) -> Step:
        return self._stacked(self.env.step(action))

    def _stacked(self, step: Step) -> Step:
        with on_this_thread():
            pushed = push_frame(self.stack, step.obs, step.first, self.spec.frame_padding)
            self.stack = tree.select(step.ready, pushed, self.stack)
        return replace(step, obs=self.stack)

    def state_dict(self) -> State:
        return super().state_dict() | {"stack": self.stack}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.stack = tree.to_device(state["stack"], self.spec.device)


class ActionHistory(Wrapper):
    """Shows each slot's last `length` actions beside its observation."""

    def __init__(self, env: Env, length: int) -> None:
        super().__init__(env)
        spec = env.spec
        self._past = PastActions(spec.action_space, length).to(spec.device)
        self.spec = action_history.with_history(spec, self._past.space)
        self._blank_action = spaces.blank(spec.action_space, spec.num_envs, spec.device)
        self.history = self._past.blank(spec.num_envs)
        self.takes_action = torch.zeros(spec.num_envs, dtype=torch.bool, device=spec.device)

    def reset(self, seed: int) -> Step:
        return self._shown(self.env.reset(seed), self.history)

    def step(self, action: Tree) -> Step:
        with on_this_thread():
            # What an idle slot is given may be anything.
            taken = tree.select(self.takes_action, action, self._blank_action)
            history = tree.select(self.takes_action, self._past.pushed(self.history, taken), self.history)
        return self._shown(self.env.step(action), history)

    def _shown(self, step: Step, history: Tensor) -> Step:
        with on_this_thread():
            self.history = self._past.cleared(history, step.ready & step.first)
            self.takes_action = step.ready & ~step.last
        return replace(step, obs=action_history.join(self.spec, step.obs, self.history))

    def state_dict(self) -> State:
        return super().state_dict() | {"history": self.history, "takes_action": self.takes_action}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        kept = (state["history"], state["takes_action"])
        self.history, self.takes_action = tree.to_device(kept, self.spec.device)


def with_action_history(env: Env, length: int) -> Env:
    if length in (0, env.spec.action_history):
        return env
    if env.spec.action_history:
        raise ReverieError(
            f"action_history is {length}, but the env already shows {env.spec.action_history}."
        )
    return ActionHistory(env, length)


class OnDevice(Wrapper):
    """Moves an env's steps to the learner's device, and the actions back."""

    def __init__(self, env: Env, device: torch.device) -> None:
        super().__init__(env)
        self.spec = replace(env.spec, device=device)

    def reset(self, seed: int) -> Step:
        return tree.to_device(self.env.reset(seed), self.spec.device)

    def step(self, action: Tree) -> Step:
        step = self.env.step(tree.to_device(action, self.env.spec.device))
        return tree.to_device(step, self.spec.device)


class BoundedActions(Wrapper):
    """Shows a narrower Box of actions than the env's own, and lets none beyond it through."""

    def __init__(self, env: Env, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__(env)
        space = narrowed(env.spec.action_space, low, high)
        self.spec = replace(env.spec, action_space=space)
        kind = spaces.tensor_dtype(space)
        self._bounds = [torch.tensor(end).to(env.spec.device, kind) for end in (space.low, space.high)]

    def reset(self, seed: int) -> Step:
        return self.env.reset(seed)

    def step(self, action: Tensor) -> Step:
        return self.env.step(action.clamp(*self._bounds))


def narrowed(space: Space, low: Sequence[float], high: Sequence[float]) -> Box:
    """An end that is not given stays."""
    if not isinstance(space, Box):
        raise ReverieError(f"action_bounds needs a Box of actions, and the env's are {space}.")
    if not {len(low), len(high)} <= {0, 1, space.low.size}:
        raise ReverieError(f"action_bounds needs one low and high, or one for each number of {space}.")
    lowest, highest = (
        np.resize(given, space.shape).astype(space.dtype) if given else own
        for given, own in ((low, space.low), (high, space.high))
    )
    # A log's rounding may have put its numbers a little outside.
    slack = ACTION_SLACK * (highest.astype(float) - lowest)
    if ((lowest > highest) | (lowest < space.low - slack) | (highest > space.high + slack)).any():
        raise ReverieError(
            f"action_bounds go from {lowest} to {highest}, which is not within the env's {space}."
        )
    return Box(lowest, highest, dtype=space.dtype.type)

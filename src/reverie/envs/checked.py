"""Holding a user's batched env to the contract, since breaking it is often silent."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from reverie.core import masks, spaces, tree
from reverie.core.errors import BrokenContract, ReverieError
from reverie.core.protocols import Env, State
from reverie.core.records import Spec, Step
from reverie.core.tree import Tree
from reverie.envs.mask_sources import in_info, mask_source
from reverie.envs.wrappers import Wrapper

# Long enough to see episodes end, and short enough to cost nothing.
CHECKED_TICKS = 2000


class Checked(Wrapper):
    """Checks an env's first steps. It hands the env a copy of each action, which the env may change."""

    def __init__(self, env: Env, action_masks: bool = True) -> None:
        super().__init__(env)
        self.action_masks = action_masks
        self.spec = as_spec(env)
        self._find_mask = mask_source(env, self.spec.observation_space, self.spec.action_space)
        self._ticks = 0
        self._between_episodes: Tensor | bool = False

    def reset(self, seed: int) -> Step:
        self._between_episodes = True
        return self._checked(self.env.reset(seed))

    def step(self, action: Tree) -> Step:
        return self._checked(self.env.step(tree.clone(action)))

    def _checked(self, step: Step) -> Step:
        self._ticks += 1
        if self._ticks <= CHECKED_TICKS:
            check_layout(step, self.spec)
            check_flags(step, self._between_episodes)
            self._between_episodes = (step.ready & step.last) | (~step.ready & self._between_episodes)
        if not self.action_masks:
            return replace(step, info={key: value for key, value in step.info.items() if key != masks.KEY})
        if masks.KEY in step.info:
            return step
        mask = in_info(step.info)
        if mask is None and self._find_mask is not None:
            mask = self._find_mask(step.obs)
            mask = (
                None
                if mask is None
                else tree.flatten_rows(mask if isinstance(mask, dict) else torch.as_tensor(mask))
            )
        return (
            step if mask is None else replace(step, info=step.info | {masks.KEY: mask.to(step.ready.device)})
        )

    def state_dict(self) -> State:
        return self.env.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._between_episodes = False
        self.env.load_state_dict(state)


def as_spec(env: Any) -> Spec:
    """Any object with a `Spec`'s attributes will do as one."""
    for name in ("observation_space", "action_space", "num_envs"):
        if not hasattr(env.spec, name):
            raise ReverieError(
                f"{type(env).__name__} is not a gymnasium.Env, and its spec is not a reverie.Spec: "
                f"it has no {name}."
            )
    names = [field.name for field in fields(Spec) if hasattr(env.spec, field.name)]
    return Spec(**{name: getattr(env.spec, name) for name in names})


def check_layout(step: Any, spec: Spec) -> None:
    if not isinstance(step, Step):
        raise ReverieError(f"reset and step must return a reverie.Step, not a {type(step).__name__}.")
    expected: dict[str, tuple[Any, tuple[int, ...]]] = {
        name: (getattr(step, name), ()) for name in ("reward", "cont", "first", "last", "ready")
    }
    for path, leaf in spaces.leaves(spec.observation_space):
        value = step.obs
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        expected[spaces.label("obs", path)] = (value, spaces.shape_of(leaf))
    for key in spec.info_keys:
        if key not in step.info:
            raise ReverieError(f"Step.info[{key!r}] is missing, but spec.info_keys names it.")
        expected[f"info[{key!r}]"] = (step.info[key], ())
    for name, (value, shape) in expected.items():
        if not isinstance(value, torch.Tensor) or value.shape != (spec.num_envs, *shape):
            got = getattr(value, "shape", type(value).__name__)
            raise ReverieError(f"Step.{name} must be a tensor of shape {(spec.num_envs, *shape)}, not {got}.")
        if (name in ("first", "last", "ready")) and value.dtype != torch.bool:
            raise ReverieError(f"Step.{name} must be a bool tensor, not {value.dtype}.")


def check_flags(step: Step, between_episodes: Tensor | bool) -> None:
    faults = {
        "After a reset or `last`, a slot's next ready step must be `first`.": ~step.first & between_episodes,
        "A `first` step must have a reward of 0.": step.first & (step.reward != 0),
        "`cont` must lie between 0 and 1.": (step.cont < 0) | (step.cont > 1),
    }
    for text, slots in faults.items():
        if (slots & step.ready).any():
            raise BrokenContract(f"The env broke a rule: {text}")

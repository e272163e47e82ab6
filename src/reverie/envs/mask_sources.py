"""The places where envs keep their action masks."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

import gymnasium
from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from reverie.core import masks, spaces
from reverie.core.errors import warn
from reverie.envs.gym_wrappers import wrappers_of

# sb3-contrib has the plural.
NAMES = (masks.KEY, "action_masks")
ACTION_WRAPPERS = (gymnasium.ActionWrapper, gymnasium.vector.VectorActionWrapper)
_ABSENT = object()


def in_info(info: Mapping[str, Any]) -> Any:
    found = info.get(NAMES[0])
    return info.get(NAMES[1]) if found is None else found


def key_in_observation(observation_space: Space, action_space: Space) -> str | None:
    width = sum(masks.choice_counts(action_space))
    for key in NAMES:
        if isinstance(observation_space, Dict) and key in observation_space.spaces:
            leaves = spaces.leaves(observation_space[key])
            if width == sum(math.prod(spaces.shape_of(leaf)) for _, leaf in leaves):
                return key
    return None


def mask_method(env: Any) -> Callable[[], Any] | None:
    """From the outermost `action_masks` or `action_mask`: a method, a property or an attribute."""
    layers = _with_the_same_actions(env)
    for layer in layers:
        if (found := _mask_of_layer(layer)) is not None:
            return found
    inner = wrappers_of(env)[-1]
    if inner is not layers[-1] and any(map(_mask_of_layer, wrappers_of(env))):
        warn(
            "The env's action masks are not obeyed, since a wrapper changes its actions. Give that one masks."
        )
    elif isinstance(inner, SyncVectorEnv) and mask_method(inner.envs[0]) is not None:
        methods: list[Any] = [mask_method(copy) for copy in inner.envs]
        return lambda: [method() for method in methods]
    elif isinstance(inner, AsyncVectorEnv) and inner.call("has_wrapper_attr", NAMES[1])[0]:
        return partial(inner.call, NAMES[1])
    return None


def _mask_of_layer(layer: Any) -> Callable[[], Any] | None:
    for name in reversed(NAMES):
        # A property may fail until the first reset.
        member = inspect.getattr_static(layer, name, _ABSENT)
        if member is _ABSENT:
            continue
        if isinstance(member, property) or not callable(getattr(layer, name)):
            return partial(getattr, layer, name)
        if _takes_no_arguments(method := getattr(layer, name)):
            return method
    return None


def _with_the_same_actions(env: Any) -> list[Any]:
    """Beneath a wrapper that changes actions, a mask would forbid the wrong ones."""
    layers = wrappers_of(env)
    for index, layer in enumerate(layers[:-1]):
        if isinstance(layer, ACTION_WRAPPERS) or layer.action_space != layer.env.action_space:
            return layers[: index + 1]
    return layers


def mask_source(env: Any, observation_space: Space, action_space: Space) -> Callable[[Any], Any] | None:
    """For a mask that is not in the info: a function from the observation to it."""
    if not masks.choice_counts(action_space):
        return None
    if (key := key_in_observation(observation_space, action_space)) is not None:
        return itemgetter(key)
    method = mask_method(env)
    return None if method is None else lambda _: method()


def pass_up_hidden_mask(env: Any) -> None:
    """A wrapper such as FlattenObservation hides a mask in the observation. The info gets past it."""
    for outer, inner in pairwise(_with_the_same_actions(env)):
        is_shown = key_in_observation(outer.observation_space, outer.action_space)
        if is_shown or isinstance(inner, MaskInInfo):
            return
        if key := key_in_observation(inner.observation_space, inner.action_space):
            outer.env = MaskInInfo(inner, key)
            return


class MaskInInfo(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, key: str) -> None:
        super().__init__(env)
        self.key = key

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._with_mask(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._with_mask(*self.env.step(action))

    def _with_mask(self, obs: Any, *rest: Any) -> tuple[Any, ...]:
        *outcome, info = rest
        return obs, *outcome, info if obs is None else {masks.KEY: obs[self.key], **(info or {})}


def mask_finder(env: Any, action_masks: bool = True) -> Callable[[Any, Any], Any]:
    """For a Gymnasium env: a function from an observation and its info to the mask, or None."""
    if not action_masks or not masks.choice_counts(env.action_space):
        return lambda obs, info: None
    pass_up_hidden_mask(env)
    # At the first observation, since a reset may be what sets an attribute.
    source = cache(partial(mask_source, env, env.observation_space, env.action_space))

    def find(obs: Any, info: Any) -> Any:
        mask = in_info(info) if info else None
        if mask is None and (found := source()) is not None:
            return found(obs)
        return mask

    return find


def _takes_no_arguments(method: Any) -> bool:
    """Taxi's `action_mask` takes a state."""
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True

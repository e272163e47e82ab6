"""The places where envs keep their action masks."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from reverie.core import masks, spaces
from reverie.envs.gym_wrappers import wrappers_of

# sb3-contrib has the plural.
NAMES = (masks.KEY, "action_masks")


def in_info(info: Mapping[str, Any]) -> Any:
    found = info.get(NAMES[0])
    return info.get(NAMES[1]) if found is None else found


def is_in_observation(observation_space: Space, action_space: Space) -> bool:
    if not isinstance(observation_space, Dict) or masks.KEY not in observation_space.spaces:
        return False
    leaves = spaces.leaves(observation_space[masks.KEY])
    size = sum(math.prod(spaces.shape_of(leaf)) for _, leaf in leaves)
    return size == sum(masks.choice_counts(action_space))


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The outermost `action_masks()` or `action_mask()` among an env and its wrappers."""
    for layer in wrappers_of(env):
        for name in reversed(NAMES):
            if _takes_no_arguments(method := getattr(layer, name, None)):
                return method
    inner = wrappers_of(env)[-1]
    if isinstance(inner, SyncVectorEnv) and mask_method(inner.envs[0]) is not None:
        methods: list[Any] = [mask_method(copy) for copy in inner.envs]
        return lambda: [method() for method in methods]
    if isinstance(inner, AsyncVectorEnv) and inner.call("has_wrapper_attr", NAMES[1])[0]:
        return partial(inner.call, NAMES[1])
    return None


def mask_source(env: Any, observation_space: Space, action_space: Space) -> Callable[[Any], Any] | None:
    """For a mask that is not in the info: a function from the observation to it."""
    if not masks.choice_counts(action_space):
        return None
    if is_in_observation(observation_space, action_space):
        return lambda obs: obs[masks.KEY]
    method = mask_method(env)
    return None if method is None else lambda _: method()


def mask_finder(env: Any, action_masks: bool = True) -> Callable[[Any, Any], Any]:
    """For code that plays a single env: a function from an observation and its info to the mask, or None."""
    takes_masks = action_masks and bool(masks.choice_counts(env.action_space))
    source = mask_source(env, env.observation_space, env.action_space)

    def find(obs: Any, info: Any) -> Any:
        if not takes_masks:
            return None
        mask = in_info(info or {})
        return source(obs) if mask is None and source is not None else mask

    return find


def _takes_no_arguments(method: Any) -> bool:
    """Taxi's `action_mask` takes a state."""
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True

"""Spaces as plain values, for stored files and for comparing two of them."""

import math
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from reverie.core import masks, spaces
from reverie.core.errors import ReverieError
from reverie.core.players import AGENT_ID
from reverie.core.records import Spec


def describe(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {key: describe(part) for key, part in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [describe(part) for part in space.spaces]}
    dtype = {} if space.dtype == np.int64 else {"dtype": space.dtype.name}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **dtype}
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), **dtype}
    shape = list(spaces.shape_of(space))
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "shape": shape}
    bounds = {"low": _compact(space.low), "high": _compact(space.high)}
    return {"type": "Box", "shape": shape, "dtype": space.dtype.name, **bounds}


def _compact(bound: np.ndarray) -> Any:
    values = np.unique(bound)
    return values.item() if values.size == 1 else bound.tolist()


def rebuild(plain: dict[str, Any]) -> Space:
    dtype = {"dtype": plain["dtype"]} if "dtype" in plain else {}
    match plain["type"]:
        case "Dict":
            return Dict([(key, rebuild(part)) for key, part in plain["spaces"].items()])
        case "Tuple":
            return Tuple([rebuild(part) for part in plain["spaces"]])
        case "Discrete":
            return Discrete(plain["n"], start=plain["start"], **dtype)
        case "MultiDiscrete":
            return MultiDiscrete(plain["nvec"], start=plain["start"], **dtype)
        case "MultiBinary":
            shape = plain["shape"]
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
    low, high = (np.full(plain["shape"], np.array(plain[end], plain["dtype"])) for end in ("low", "high"))
    return Box(low, high, dtype=plain["dtype"])


def describe_spec(spec: Spec) -> dict[str, Any]:
    """The part of a spec that a policy depends on."""
    history = {"action_history": spec.action_history, "history_made_dict": spec.history_made_dict}
    of_players = ("players", "kinds", "added_keys", "keys_made_dict")
    return {
        "observation_space": describe(spec.observation_space),
        "action_space": describe(spec.action_space),
        "frame_stack": spec.frame_stack,
        "frame_padding": spec.frame_padding,
        "num_envs": spec.num_envs,
        **(history if spec.action_history else {}),
        **{name: getattr(spec, name) for name in of_players if getattr(spec, name)},
    }


def describe_actions(space: Space) -> dict[str, Any]:
    """What an entropy is measured against: the logarithm of the number of choices, and the Box numbers."""
    most_entropy = math.fsum(map(math.log, masks.choice_counts(space)))
    numbers = sum(math.prod(leaf.shape) for _, leaf in spaces.leaves(space) if isinstance(leaf, Box))
    return {"action_log_choices": most_entropy, "action_numbers": numbers}


def rebuild_spec(plain: dict[str, Any], **changes: Any) -> Spec:
    rebuilt: dict[str, Any] = {name: rebuild(plain[name]) for name in ("observation_space", "action_space")}
    return Spec(**plain | rebuilt | changes)


def fits(trained: Spec, offered: Spec) -> bool:
    """Whether the observations are those that a policy takes."""
    given = spaces.without(offered.observation_space, trained.unread_keys)
    return outline(trained.observation_space, "observation") == outline(given, "observation")


def check_fit(trained: Spec, offered: Spec, name: str) -> None:
    """Refuse an env that a policy cannot act in. Observation bounds may differ."""
    knows_players = trained.has_separate_policies or AGENT_ID in trained.added_keys
    if knows_players and trained.players != offered.players:
        raise ReverieError(
            f"The policy knows the players {trained.players}, but {name} has {offered.players}."
        )
    acts_alike = outline(trained.action_space, "action") == outline(offered.action_space, "action")
    for role, is_right in {"observation": fits(trained, offered), "action": acts_alike}.items():
        if not is_right:
            expected, found = (getattr(spec, f"{role}_space") for spec in (trained, offered))
            raise ReverieError(f"The policy has the {role} space {expected}, but {name} has {found}.")


def outline(space: Space, role: str) -> list[Any]:
    parts: list[Any] = []
    for path, leaf in spaces.leaves(space):
        if isinstance(leaf, Box):
            bounds = np.array([leaf.low, leaf.high], np.float32).tolist() if role == "action" else None
            parts.append((path, leaf.shape, spaces.array_dtype(leaf), bounds))
        else:
            parts.append((path, describe(leaf) | {"dtype": None}))
    return parts

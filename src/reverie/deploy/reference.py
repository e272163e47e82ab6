"""What the GDScript runner and the C header do with a description, in NumPy, to check a file with."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from reverie.core import masks, spaces
from reverie.core.tree import Tree
from reverie.deploy.description import Plain, mask_width

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def run_described(
    policy: Plain, obs: Tree, state: np.ndarray | None, mask: np.ndarray | None
) -> list[np.ndarray]:
    """The action's leaves, and then any next state."""
    sizes = policy.get("state", {})
    kept = (
        {}
        if state is None
        else dict(zip(sizes, np.split(state, np.cumsum(list(sizes.values()))[:-1], axis=1), strict=True))
    )
    history = kept["history"] + np.ravel(policy["padding"]) if "history" in kept else None
    leaves = [
        history if entry.get("is_history") else spaces.at(obs, entry["path"]) for entry in policy["inputs"]
    ]
    x = np.concatenate(list(map(_read, policy["inputs"], leaves)), axis=1)
    for number, layer in enumerate(policy["layers"]):
        if "memory" in kept and policy["memory"]["before_layer"] == number:
            output, kept["memory"] = _remember(
                policy["memory"], np.hstack([x, kept["action"]]), kept["memory"]
            )
            x = np.hstack([x, output])
        x = _linear(layer, x)
        if layer["layer_norm"]:
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        x = ACTIVATIONS[layer["activation"]](x)
    actions = _actions(policy, x, obs, mask)
    if state is None:
        return actions
    taken = np.hstack(list(map(_as_features, policy["actions"], actions)))
    if "action" in kept:
        kept["action"] = taken
    if "history" in kept:
        kept["history"] = np.hstack([kept["history"], taken - policy["padding"][0]])[:, taken.shape[1] :]
    return [*actions, np.hstack(list(kept.values()))]


def _linear(layer: Plain, x: np.ndarray) -> np.ndarray:
    return x @ np.transpose(layer["weights"]) + layer.get("bias", 0)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _remember(memory: Plain, inputs: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell's output, and its next state."""
    given = _linear(memory["from_inputs"], inputs)
    if memory["cell"] == "lstm":
        output, cell = np.split(state, 2, axis=1)
        write, keep, candidate, show = np.split(given + _linear(memory["from_state"], output), 4, axis=1)
        cell = _sigmoid(keep) * cell + _sigmoid(write) * np.tanh(candidate)
        output = _sigmoid(show) * np.tanh(cell)
        return output, np.hstack([output, cell])
    reset, keep, candidate = np.split(given, 3, axis=1)
    own_reset, own_keep, own_candidate = np.split(_linear(memory["from_state"], state), 3, axis=1)
    candidate = np.tanh(candidate + _sigmoid(reset + own_reset) * own_candidate)
    state = candidate + _sigmoid(keep + own_keep) * (state - candidate)
    return state, state


def _as_features(entry: Plain, action: np.ndarray) -> np.ndarray:
    if entry["kind"] == "choices":
        offsets = np.cumsum([0, *entry["counts"][:-1]]) - entry["starts"]
        return _read(entry | {"size": sum(entry["counts"]), "offsets": offsets}, action)
    return action if entry["kind"] == "bits" else (action - entry["center"]) / entry["half_range"]


def _actions(policy: Plain, x: np.ndarray, obs: Tree, mask: np.ndarray | None) -> list[np.ndarray]:
    widths = list(map(mask_width, policy["actions"]))
    if mask is None and isinstance(policy.get("mask"), list):
        leaves = [(spaces.at(obs, each["path"]), each["size"]) for each in policy["mask"]]
        mask = np.concatenate([leaf.reshape(len(x), -1)[:, -size:] != 0 for leaf, size in leaves], axis=1)
    if mask is None:
        mask = np.ones((len(x), sum(widths)), bool)
    pairs = zip(policy["actions"], np.split(mask, np.cumsum(widths)[:-1], axis=1), strict=True)
    return [_act(entry, x[:, entry["column"] :], allowed) for entry, allowed in pairs]


def _read(entry: Plain, values: Any) -> np.ndarray:
    values = values.reshape(len(values), -1)
    if entry["kind"] == "numbers":
        return np.clip((values - np.array(entry["mean"])) * entry["scale"], -entry["limit"], entry["limit"])
    one_hot = np.zeros((len(values), entry["size"]))
    np.put_along_axis(one_hot, values + entry["offsets"], 1, axis=1)
    return one_hot


def _act(entry: Plain, outputs: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    if entry["kind"] == "bits":
        may_be_off, may_be_on = allowed[:, ::2], allowed[:, 1::2]
        return np.where(may_be_off == may_be_on, outputs[:, : entry["size"]] > 0, may_be_on)
    if entry["kind"] == "choices":
        chosen = []
        for start, end in pairwise([0, *accumulate(entry["counts"])]):
            scores, own = outputs[:, start:end], allowed[:, start:end]
            chosen.append(np.where(own | ~own.any(1, keepdims=True), scores, masks.FORBIDDEN).argmax(1))
        return np.stack(chosen, axis=1) + entry["starts"]
    units = outputs[:, : len(entry["low"])]
    scaled = entry["center"] + (np.tanh(units) if entry["tanh"] else units) * entry["half_range"]
    action = np.clip(scaled, entry["low"], entry["high"])
    return action.round() if entry["whole"] else action

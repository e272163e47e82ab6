"""An MLP policy as plain lists, for the Godot add-on's reverie_policy.gd. docs/export.md has the format."""

import json
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from reverie.core import masks, spaces
from reverie.core.errors import ReverieError
from reverie.core.players import AGENT_ID
from reverie.core.tree import Tree
from reverie.deploy.program import Runner
from reverie.experiment.policy import TrainedPolicy
from reverie.nets.actions import BoxScale
from reverie.nets.distributions import BoundedNormal, Joint, SquashedNormal
from reverie.nets.encoders import Identity, MLPEncoder, Selection
from reverie.nets.features import OneHot, Pixels
from reverie.nets.layers import MLP
from reverie.nets.networks import FeedForward
from reverie.nets.normalizers import OBSERVATION_LIMIT

VERSION = 1
# A runner of the first version would ignore the key `mask`, so it must refuse such a file.
VERSION_WITH_MASK = 2
JSON_START = b'{"format": "reverie-mlp"'
LARGEST = float(np.finfo(np.float32).max)
Plain = dict[str, Any]
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def write_json(policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None, path: Path) -> Runner:
    agent = policy.agent.unwrapped
    if policy._remembers:
        raise _refusal("it remembers earlier steps")
    encoder, head = _acting_network(agent)
    layers = [] if isinstance(encoder, Identity) else _layers(encoder.layers, "relu")
    layers += _layers(head, "none")
    inputs = _from_own_observation(_inputs(agent), layers[0], policy)
    described = {
        "format": "reverie-mlp",
        "version": VERSION,
        "inputs": inputs,
        "layers": layers,
        "actions": _actions(agent),
    }
    # The runner obeys any mask that it is given, so the file says only what to do without one.
    if policy._observed_mask is not None:
        leaves = [{"path": list(keys), "size": size} for keys, size in policy._observed_mask.sizes.items()]
        described |= {"version": VERSION_WITH_MASK, "mask": leaves}
    elif mask is not None and policy._needs_mask:
        described |= {"version": VERSION_WITH_MASK, "mask": "required"}
    path.write_text(json.dumps(described, allow_nan=False), encoding="utf-8")
    stored = json.loads(path.read_bytes())
    return lambda obs, _, mask: _run(stored, obs, mask)


def _acting_network(agent: Any) -> tuple[Any, MLP]:
    network = getattr(agent, "network", None)
    if any(isinstance(converter, Pixels) for _, converter in _read_leaves(agent)):
        raise _refusal("it looks at images")
    found = network.policy_layers() if isinstance(network, FeedForward) else None
    if found is None:
        raise _refusal(f"{type(agent).__name__} does not choose by one pass through an MLP")
    encoder = found[0].selected if isinstance(found[0], Selection) else found[0]
    if not isinstance(encoder, Identity | MLPEncoder) or not isinstance(found[1], MLP):
        raise _refusal(f"its encoder or its head is not an MLP, but a {type(encoder).__name__}")
    return encoder, found[1]


def _read_leaves(agent: Any) -> list[tuple[spaces.Path, Any]]:
    """Each leaf of the observation that the policy reads, with its converter."""
    pairs = zip(agent.inputs.paths, agent.inputs.converters, strict=True)
    return [(path, each) for path, each in pairs if not set(path[:1]) & set(agent.inputs.optional_keys)]


def _refusal(cause: str) -> ReverieError:
    return ReverieError(f"A .json file cannot hold this policy: {cause}. Export it as .onnx.")


def _layers(mlp: MLP, last_activation: str) -> list[Plain]:
    layers = []
    for index, (weight, bias) in enumerate(mlp.layers):
        is_hidden = index < len(mlp.layers) - 1
        layer = {"weights": mlp.get_parameter(weight).T.tolist(), "bias": mlp.get_parameter(bias).tolist()}
        activation = mlp.activation if is_hidden else last_activation
        layers.append(layer | {"layer_norm": mlp.layer_norm and is_hidden, "activation": activation})
    return layers


def _inputs(agent: Any) -> list[Plain]:
    inputs = []
    for path, converter in _read_leaves(agent):
        entry: Plain = {"path": list(path)}
        if isinstance(converter, OneHot):
            entry |= {"kind": "choices", "size": converter.shape[0], "offsets": converter.offsets.tolist()}
        elif converter.normalizer is None:
            statistics = {"mean": [0] * converter.size, "scale": [1] * converter.size}
            entry |= {"kind": "numbers", **statistics, "limit": LARGEST}
        else:
            statistics = {name: getattr(converter.normalizer, name).tolist() for name in ("mean", "scale")}
            entry |= {"kind": "numbers", **statistics, "limit": OBSERVATION_LIMIT}
        inputs.append(entry)
    return inputs


def _from_own_observation(inputs: list[Plain], first_layer: Plain, policy: TrainedPolicy) -> list[Plain]:
    """The inputs as the game has them. An agent's id never changes, so it becomes part of the first bias."""
    spec = policy.spec
    paths = [entry["path"] for entry in inputs]
    if AGENT_ID in spec.added_keys:
        place = paths.index([AGENT_ID])
        start = sum(entry.get("size") or len(entry["mean"]) for entry in inputs[:place])
        ids = inputs.pop(place)
        weights = np.array(first_layer["weights"])
        lit = start + np.array(ids["offsets"]) + int(policy._seat or 0)
        first_layer["bias"] = (first_layer["bias"] + weights[:, lit].sum(1)).tolist()
        first_layer["weights"] = np.delete(weights, np.s_[start : start + ids["size"]], axis=1).tolist()
    return [entry | {"path": entry["path"][spec.keys_made_dict :]} for entry in inputs]


def _actions(agent: Any) -> list[Plain]:
    leaves = list(spaces.leaves(agent.spec.action_space))
    distribution = getattr(agent, "distribution", None)
    parts = distribution.parts if isinstance(distribution, Joint) else [distribution] * len(leaves)
    # A dueling head starts with the state's value, which changes no ranking.
    column = int(getattr(agent.network, "dueling", False))
    actions = []
    for (path, leaf), part in zip(leaves, parts, strict=True):
        entry: Plain = {"path": list(path), "column": column, "single": not leaf.shape}
        size = int(np.prod(leaf.shape))
        if isinstance(leaf, Box):
            scale = BoxScale(leaf)
            for name in ("low", "high", "center", "half_range"):
                entry[name] = scale.get_buffer(name).clamp(-LARGEST, LARGEST).tolist()
            # A deterministic actor has no distribution, and ends in tanh.
            squashes = part is None or isinstance(part, BoundedNormal | SquashedNormal)
            entry |= {"kind": "box", "tanh": squashes, "whole": leaf.dtype.kind != "f"}
        elif isinstance(leaf, MultiBinary):
            entry |= {"kind": "bits", "size": size}
        else:
            counts, starts = spaces.categories(leaf)
            entry |= {"kind": "choices", "counts": counts, "starts": starts}
        column += size if part is None else part.inputs
        actions.append(entry)
    return actions


def _run(policy: Plain, obs: Tree, mask: np.ndarray | None) -> list[np.ndarray]:
    """What the GDScript runner does, to check a file with."""
    x = np.concatenate([_read(entry, spaces.at(obs, entry["path"])) for entry in policy["inputs"]], axis=1)
    for layer in policy["layers"]:
        x = x @ np.transpose(layer["weights"]) + layer["bias"]
        if layer["layer_norm"]:
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        x = ACTIVATIONS[layer["activation"]](x)
    widths = [2 * entry.get("size", 0) + sum(entry.get("counts", [])) for entry in policy["actions"]]
    if mask is None and isinstance(policy.get("mask"), list):
        leaves = [(spaces.at(obs, each["path"]), each["size"]) for each in policy["mask"]]
        mask = np.concatenate([leaf.reshape(len(x), -1)[:, -size:] != 0 for leaf, size in leaves], axis=1)
    if mask is None:
        mask = np.ones((len(x), sum(widths)), bool)
    pairs = zip(policy["actions"], np.split(mask, np.cumsum(widths)[:-1], axis=1), strict=True)
    return [_act(entry, x[:, entry["column"] :], allowed) for entry, allowed in pairs]


def _read(entry: Plain, values: np.ndarray) -> np.ndarray:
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

"""A policy as plain lists of its inputs, layers, memory and actions, for Godot's file and for C's."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary

from reverie.core import action_history, spaces
from reverie.core.errors import ReverieError
from reverie.core.players import AGENT_ID
from reverie.deploy.program import state_sizes
from reverie.experiment.policy import TrainedPolicy
from reverie.nets.actions import BoxScale, PastActions
from reverie.nets.batch_norm import EPSILON, NormalizedMLP
from reverie.nets.distributions import BoundedNormal, Joint, SquashedNormal
from reverie.nets.encoders import Identity, MLPEncoder, Selection
from reverie.nets.features import OneHot, Pixels
from reverie.nets.layers import MLP
from reverie.nets.memory import GRU, LSTM, Recurrent
from reverie.nets.networks import FeedForward
from reverie.nets.normalizers import OBSERVATION_LIMIT

LARGEST = float(np.finfo(np.float32).max)
CELLS = {GRU: "gru", LSTM: "lstm"}
Plain = dict[str, Any]


def describe(policy: TrainedPolicy, kind: str) -> Plain:
    """`kind` names the file in a refusal."""
    agent, spec = policy.agent.unwrapped, policy.spec
    encoder, recurrent, head = _acting_network(agent, kind)
    layers = [] if isinstance(encoder, Identity) else _layers(encoder.layers, "relu")
    memory = None if recurrent is None else _memory(recurrent.memory, len(layers))
    # With no encoder's layer before it, a memory reads the inputs too.
    readers = [memory["from_inputs"]] if memory and not layers else []
    layers += _layers(head, "none") if isinstance(head, MLP) else _folded_layers(head)
    described = {
        "inputs": _from_own_observation(_inputs(agent), [layers[0], *readers], policy),
        "layers": layers,
        "actions": _actions(agent),
        "state": state_sizes(policy),
    }
    if memory:
        described["memory"] = memory
    if spec.action_history:
        described["padding"] = PastActions(spec.action_space, spec.action_history).padding.tolist()
    if policy._observed_mask is not None:
        described["mask"] = [
            {"path": list(keys), "size": size} for keys, size in policy._observed_mask.sizes.items()
        ]
    return described


def input_size(entry: Plain) -> int:
    return int(entry.get("size") or len(entry["mean"]))


def mask_width(action: Plain) -> int:
    return int(2 * action.get("size", 0) + sum(action.get("counts", [])))


def _acting_network(agent: Any, kind: str) -> tuple[Any, Recurrent | None, MLP | NormalizedMLP]:
    network = getattr(agent, "network", None)
    if any(isinstance(converter, Pixels) for _, converter in _read_leaves(agent)):
        raise refusal(kind, "it looks at images")
    found = network.policy_layers() if isinstance(network, FeedForward) else None
    if found is None:
        raise refusal(kind, f"{type(agent).__name__} does not choose by one pass through an MLP")
    encoder, head = found
    recurrent = encoder if isinstance(encoder, Recurrent) else None
    if recurrent is not None and type(recurrent.memory) not in CELLS:
        raise refusal(kind, f"its memory is a {type(recurrent.memory).__name__}")
    encoder = encoder if recurrent is None else recurrent.encoder
    encoder = encoder.selected if isinstance(encoder, Selection) else encoder
    if not isinstance(encoder, Identity | MLPEncoder) or not isinstance(head, MLP | NormalizedMLP):
        raise refusal(kind, f"its encoder or its head is not an MLP, but a {type(encoder).__name__}")
    return encoder, recurrent, head


def _memory(cell: Any, before_layer: int) -> Plain:
    return {
        "cell": CELLS[type(cell)],
        "before_layer": before_layer,
        "from_inputs": {"weights": cell.input_weight.T.tolist(), "bias": cell.bias.tolist()},
        "from_state": {"weights": cell.state_weight.T.tolist()},
    }


@torch.no_grad()
def _folded_layers(mlp: Any) -> list[Plain]:
    """With running statistics a batch norm only scales and shifts, which the layer beside it can do."""
    scales = [(norm.gain * (norm.variance + EPSILON).rsqrt()).double().flatten() for norm in mlp.norms]
    shifts = [
        norm.shift.flatten() - norm.mean.flatten() * scale
        for norm, scale in zip(mlp.norms, scales, strict=True)
    ]
    after = [*zip(scales[1:], shifts[1:], strict=True), (1, mlp.bias.flatten())]
    layers = []
    for index, (weight, (scale, bias)) in enumerate(zip(mlp.weights, after, strict=True)):
        weight = weight.double() * scale
        if index == 0:
            weight, bias = scales[0].unsqueeze(1) * weight, bias + shifts[0] @ weight
        activation = "relu" if index < len(after) - 1 else "none"
        layers.append(
            {
                "weights": weight.T.tolist(),
                "bias": bias.tolist(),
                "layer_norm": False,
                "activation": activation,
            }
        )
    return layers


def _read_leaves(agent: Any) -> list[tuple[spaces.Path, Any]]:
    """Each leaf of the observation that the policy reads, with its converter."""
    pairs = zip(agent.inputs.paths, agent.inputs.converters, strict=True)
    return [(path, each) for path, each in pairs if not set(path[:1]) & set(agent.inputs.optional_keys)]


def refusal(kind: str, cause: str) -> ReverieError:
    return ReverieError(f"{kind} cannot hold this policy: {cause}. Export it as .onnx.")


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


def _from_own_observation(inputs: list[Plain], readers: list[Plain], policy: TrainedPolicy) -> list[Plain]:
    """The inputs as the game has them. An agent's id never changes, so it joins its readers' bias."""
    spec = policy.spec
    paths = [entry["path"] for entry in inputs]
    if spec.action_history:
        inputs[paths.index([action_history.KEY])]["is_history"] = True
    if AGENT_ID in spec.added_keys:
        place = paths.index([AGENT_ID])
        start = sum(map(input_size, inputs[:place]))
        ids = inputs.pop(place)
        lit = start + np.array(ids["offsets"]) + int(policy._seat or 0)
        for layer in readers:
            weights = np.array(layer["weights"])
            layer["bias"] = (layer["bias"] + weights[:, lit].sum(1)).tolist()
            layer["weights"] = np.delete(weights, np.s_[start : start + ids["size"]], axis=1).tolist()
    is_nested = spec.keys_made_dict or spec.history_made_dict
    return [
        entry if entry.get("is_history") else entry | {"path": entry["path"][is_nested:]} for entry in inputs
    ]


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

"""`predict` as one module, from raw observations to the env's action, and its ONNX and torch.export forms."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from reverie.agents.base import Agent
from reverie.agents.memory import has_memory
from reverie.core import action_history, masks, players, spaces, tree
from reverie.core.errors import require
from reverie.core.records import Step, step_of
from reverie.core.tree import Tree
from reverie.experiment.policy import TrainedPolicy
from reverie.nets.actions import ActionFeatures, BoxScale, PastActions
from reverie.nets.features import Pixels
from reverie.nets.layers import TrainingOnly

OPSET = 18
Runner = Callable[[Tree, np.ndarray | None, np.ndarray | None], list[np.ndarray]]
"""From a tree of arrays, a state and a mask to the action's leaves, and then any next state."""


class Program(nn.Module):
    def __init__(self, policy: TrainedPolicy) -> None:
        super().__init__()
        agent = policy.agent
        self.observed_mask = policy._observed_mask
        self.spec = policy.spec
        self.given_space = policy._given_space
        self.agent = _own_copy(agent)
        self.carry = agent.initial(1)
        self.seat = 0 if policy._seat is None else int(policy._seat)

    def forward(self, obs: Tree, action_mask: Tensor | None = None) -> Tree:
        step, carry = self._start(obs, action_mask)
        decision, _ = self.agent.act(step, carry, explore=False)
        return self._given(decision.action)

    def _start(self, obs: Tree, action_mask: Tensor | None) -> tuple[Step, Tree]:
        """The step and the carry of an episode's start."""
        held = spaces.map_space(_as_held, self.given_space, obs)
        rows = tree.leaves(held)[0].shape[0]
        if action_mask is None and self.observed_mask is not None:
            action_mask = self.observed_mask(held)
        info = {} if action_mask is None else {masks.KEY: action_mask}
        carry = tree.map_leaves(lambda leaf: leaf.expand(rows, *leaf.shape[1:]), self.carry)
        read = players.as_acting(self.spec, held, torch.tensor(self.seat))
        return step_of(read, torch.ones(rows, dtype=torch.bool), info), carry

    def _given(self, action: Tree) -> Tree:
        leaves = dict(spaces.leaves(self.spec.action_space))
        given = [_as_given(leaf, spaces.at(action, path)) for path, leaf in leaves.items()]
        return spaces.assemble(list(leaves), given)


class StatefulProgram(Program):
    """All that a `Player` keeps but frames is one vector here, which is zeros at an episode's start."""

    def __init__(self, policy: TrainedPolicy) -> None:
        super().__init__(policy)
        self.past = PastActions(self.spec.action_space, self.spec.action_history)
        self.sizes = state_sizes(policy)

    def forward(self, obs: Tree, state: Tensor, action_mask: Tensor | None = None) -> tuple[Tree, Tensor]:  # type: ignore[override]
        step, carry = self._start(obs, action_mask)
        kept = dict(zip(self.sizes, state.split(list(self.sizes.values()), dim=1), strict=True))
        padding = self.past.padding
        if "history" in kept:
            history = kept["history"].unflatten(1, padding.shape) + padding
            step.obs = action_history.join(self.spec, step.obs, history)
        if "memory" in kept:
            step.first = ~step.first
            carry = carry | {"action": kept["action"], "states": {"policy": kept["memory"]}}
        decision, carry = self.agent.act(step, carry, explore=False)
        if "history" in kept:
            kept["history"] = (self.past.pushed(history, decision.action) - padding).flatten(1)
        if "memory" in kept:
            kept |= {"action": carry["action"], "memory": carry["states"]["policy"]}
        return self._given(decision.action), torch.cat(list(kept.values()), dim=1)


def state_sizes(policy: TrainedPolicy) -> dict[str, int]:
    sizes = {}
    if policy.spec.action_history:
        sizes["history"] = policy.spec.action_history * ActionFeatures(policy.spec.action_space).size
    if has_memory(policy.agent.unwrapped.config):
        carry = policy.agent.initial(1)
        sizes |= {"action": carry["action"].shape[1], "memory": carry["states"]["policy"].shape[1]}
    return sizes


def state_size(policy: TrainedPolicy) -> int:
    return sum(state_sizes(policy).values())


def _own_copy(agent: Agent) -> Agent:
    """On the CPU, and without what only training needs."""
    acting = agent.unwrapped
    dropped = {id(part): None for part in acting.children() if isinstance(part, TrainingOnly)}
    # An env's methods, which hindsight replay uses, need not be copyable.
    dropped |= {id(acting.spec): acting.spec, id(acting.config): acting.config}  # type: ignore[dict-item]
    copied = copy.deepcopy(acting, dropped).cpu().eval().requires_grad_(False)
    for part in copied.modules():
        if isinstance(part, Pixels):
            # Its faster layout reads bytes as words, which ONNX cannot.
            part.memory_format = torch.contiguous_format
    for tensor in (*copied.parameters(), *copied.buffers()):
        tensor.data = tensor.data.contiguous()
    return copied


def _as_held(leaf: Space, values: Tensor) -> Tensor:
    return values.to(_torch_dtype(spaces.array_dtype(leaf)))


def _as_given(leaf: Space, values: Tensor) -> Tensor:
    if isinstance(leaf, Box) and spaces.exceeds_int64(leaf):
        values = BoxScale(leaf).whole(values.reshape(values.shape[0], -1)).reshape(values.shape)
    values = values.to(_torch_dtype(leaf.dtype))
    if isinstance(leaf, Box) and leaf.dtype == np.float64:
        # A bound can round outwards in float32.
        return values.clamp(torch.tensor(leaf.low), torch.tensor(leaf.high))
    return values


def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def input_names(policy: TrainedPolicy, with_mask: bool) -> list[str]:
    names = [".".join(path) or "obs" for path, _ in spaces.leaves(policy._given_space)]
    state = "policy_state" if "state" in names else "state"
    mask = f"allowed_{masks.KEY}" if masks.KEY in names else masks.KEY
    return names + [state] * policy._remembers + [mask] * with_mask


def output_names(policy: TrainedPolicy, taken: list[str]) -> list[str]:
    names = [".".join(("action", *path)) for path, _ in spaces.leaves(policy.spec.action_space)]
    names = [f"next_{name}" for name in names] if set(names) & set(taken) else names
    state = "next_policy_state" if "next_state" in taken else "next_state"
    return names + [state] * policy._remembers


def trace(policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None) -> torch.export.ExportedProgram:
    """The batch of the example has to be above 1, or it would be fixed."""
    rows = tree.count_rows(_tensors(obs))
    state = np.zeros((rows, state_size(policy)), np.float32) if policy._remembers else None
    example = _tensors(obs, state, mask)
    batch = torch.export.Dim("batch")
    shapes = tree.map_leaves(lambda _: {0: batch}, example)  # type: ignore[arg-type, return-value]
    program = StatefulProgram(policy) if policy._remembers else Program(policy)
    with _quietly():
        return torch.export.export(program, example, dynamic_shapes=shapes)


def write_torch(policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None, path: Path) -> Runner:
    with _quietly(), path.open("wb") as file:
        torch.export.save(trace(policy, obs, mask), file)
    with _quietly(), path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda *given: [leaf.numpy() for leaf in tree.leaves(loaded(*_tensors(*given)))]


def write_onnx(policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None, path: Path) -> Runner:
    runtime = require("onnxruntime", "export")
    require("onnxscript", "export")
    inputs = input_names(policy, mask is not None)
    with _quietly():
        program: Any = torch.onnx.export(
            trace(policy, obs, mask),
            input_names=inputs,
            output_names=output_names(policy, inputs),
            opset_version=OPSET,
            verbose=False,
        )
    # An observation's key, such as "view", may also be the name of a value inside the graph.
    require("onnx_ir.passes.common", "export").NameFixPass()(program.model)
    model = program.model_proto
    for node in model.graph.node:
        # Stack traces, with this machine's paths.
        del node.metadata_props[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    path.write_bytes(model.SerializeToString())
    session = runtime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def run(obs: Tree, *more: np.ndarray | None) -> list[np.ndarray]:
        arrays = [spaces.at(obs, path) for path, _ in spaces.leaves(policy._given_space)]
        arrays += [each for each in more if each is not None]
        return list(session.run(None, dict(zip(inputs, arrays, strict=True))))

    return run


def _tensors(*given: Any) -> tuple[Tree, ...]:
    def convert(node: Any) -> Tree:
        if isinstance(node, dict):
            return {key: convert(node[key]) for key in sorted(node)}
        return torch.tensor(node)

    return tuple(convert(each) for each in given if each is not None)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own insides, of which a user can change nothing."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)

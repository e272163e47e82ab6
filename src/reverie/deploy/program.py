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
from reverie.core import masks, spaces, tree
from reverie.core.errors import require
from reverie.core.records import Step
from reverie.core.tree import Tree
from reverie.experiment.policy import TrainedPolicy
from reverie.nets.actions import BoxScale
from reverie.nets.features import Pixels
from reverie.nets.layers import TrainingOnly

OPSET = 18
Runner = Callable[[Tree, np.ndarray | None], list[np.ndarray]]
"""From a tree of arrays and a mask to the action's leaves."""


class Program(nn.Module):
    def __init__(self, policy: TrainedPolicy) -> None:
        super().__init__()
        agent = policy.agent
        self.observed_mask = policy._observed_mask
        self.spec = agent.spec
        self.agent = _own_copy(agent)
        self.carry = agent.initial(1)

    def forward(self, obs: Tree, action_mask: Tensor | None = None) -> Tree:
        held = spaces.map_space(_as_held, self.spec.observation_space, obs)
        rows = tree.leaves(held)[0].shape[0]
        yes = torch.ones(rows, dtype=torch.bool)
        if action_mask is None and self.observed_mask is not None:
            action_mask = self.observed_mask(held)
        info = {} if action_mask is None else {masks.KEY: action_mask}
        step = Step(
            obs=held, reward=torch.zeros(rows), cont=yes.float(), first=yes, last=~yes, ready=yes, info=info
        )
        carry = tree.map_leaves(lambda leaf: leaf.expand(rows, *leaf.shape[1:]), self.carry)
        leaves = dict(spaces.leaves(self.spec.action_space))
        decision, _ = self.agent.act(step, carry, explore=False)
        return spaces.assemble(
            list(leaves), [_as_given(leaf, spaces.at(decision.action, path)) for path, leaf in leaves.items()]
        )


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


def input_names(space: Space, with_mask: bool) -> list[str]:
    names = [".".join(path) or "obs" for path, _ in spaces.leaves(space)]
    mask = f"allowed_{masks.KEY}" if masks.KEY in names else masks.KEY
    return [*names, mask] if with_mask else names


def output_names(space: Space, taken: list[str]) -> list[str]:
    names = [".".join(("action", *path)) for path, _ in spaces.leaves(space)]
    return [f"next_{name}" for name in names] if set(names) & set(taken) else names


def trace(policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None) -> torch.export.ExportedProgram:
    """The batch of the example has to be above 1, or it would be fixed."""
    example = _tensors(obs, mask)
    batch = torch.export.Dim("batch")
    shapes = tree.map_leaves(lambda _: {0: batch}, example)  # type: ignore[arg-type, return-value]
    with _quietly():
        return torch.export.export(Program(policy), example, dynamic_shapes=shapes)


def write_torch(policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None, path: Path) -> Runner:
    with _quietly(), path.open("wb") as file:
        torch.export.save(trace(policy, obs, mask), file)
    with _quietly(), path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda obs, mask: [leaf.numpy() for leaf in tree.leaves(loaded(*_tensors(obs, mask)))]


def write_onnx(policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None, path: Path) -> Runner:
    runtime = require("onnxruntime", "export")
    require("onnxscript", "export")
    spec = policy.spec
    inputs = input_names(spec.observation_space, mask is not None)
    outputs = output_names(spec.action_space, inputs)
    with _quietly():
        program: Any = torch.onnx.export(
            trace(policy, obs, mask),
            input_names=inputs,
            output_names=outputs,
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

    def run(obs: Tree, mask: np.ndarray | None) -> list[np.ndarray]:
        arrays = [spaces.at(obs, path) for path, _ in spaces.leaves(spec.observation_space)]
        return list(session.run(None, dict(zip(inputs, [*arrays, mask], strict=False))))

    return run


def _tensors(obs: Tree, mask: np.ndarray | None) -> tuple[Tree, ...]:
    def convert(node: Any) -> Tree:
        if isinstance(node, dict):
            return {key: convert(node[key]) for key in sorted(node)}
        return torch.tensor(node)

    return tuple(convert(each) for each in (obs, mask) if each is not None)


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

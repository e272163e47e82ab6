"""Which of an agent's parts may be captured as CUDA graphs, and how an off-policy update is."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from reverie.core.errors import warn
from reverie.core.graphs import GRAPH_KINDS, Capturing, Graphs
from reverie.core.imports import is_built_in
from reverie.core.records import Metrics, Transitions
from reverie.explore.augment import Augment

Update = TypeVar("Update", bound=Callable[..., Metrics])


def captured(update: Update) -> Update:
    """For a method that learns from `Transitions`, and keeps to the rules of `core.graphs`."""

    @wraps(update)
    def with_errors(batch: Transitions, agent: Capturing, **keywords: Any) -> tuple[Metrics, Tensor | None]:
        own = replace(batch)
        return update(agent, own, **keywords), own.error

    @wraps(update)
    def call(agent: Capturing, batch: Transitions, **keywords: Any) -> Metrics:
        if agent.graphs.is_idle:
            return update(agent, batch, **keywords)
        metrics, batch.error = agent.graphs.update(with_errors, batch, agent=agent, **keywords)
        return dict(metrics)

    return cast(Update, call)


def lend_graphs(agent: Any) -> Graphs:
    """The graphs that the agent's options ask for, which its learner and its model then use."""
    config = agent.innermost.config
    device = agent.spec.device
    asked = getattr(config, "capture", False)
    compiles = getattr(config, "compile", False)
    graphs = Graphs(device, capture=device.type != "cpu" if asked is None else asked, compile=compiles)
    for part in agent.modules():
        # An agent that hands its updates on has nothing of its own to capture.
        if not isinstance(part, Capturing) or getattr(part, "innermost", part) is not part:
            continue
        part.graphs = graphs
        stranger = _stranger_in(part)
        if asked is None and stranger is not None and device.type in GRAPH_KINDS:
            part.graphs = Graphs(device, compile=compiles)
            warn(
                f"{type(part).__name__} is not captured as a graph, and so runs more slowly: a replay would "
                f"skip the Python in {stranger}. If that keeps all its state in tensors, set capture to true."
            )
    return graphs


def _stranger_in(part: Any) -> str | None:
    """The name of a class that is neither Reverie's nor PyTorch's, or of a function that augments."""
    for module in part.modules():
        kind = type(module)
        if not is_built_in(kind) and not kind.__module__.startswith(nn.__name__):
            return kind.__name__
        if isinstance(module, Augment) and module.function_names:
            return module.function_names[0]
    return None

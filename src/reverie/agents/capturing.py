"""How an agent's steps come to be recorded."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor

from reverie.core.graphs import EAGER, Capturing, Graphs
from reverie.core.records import Transitions

Update = TypeVar("Update", bound=Callable[..., Any])


def captured(update: Update) -> Update:
    """For a method that learns from `Transitions`, and keeps to the rules of `core.graphs`."""

    @wraps(update)
    def with_errors(batch: Transitions, agent: Capturing) -> tuple[Any, Tensor | None]:
        own = replace(batch)
        return update(agent, own), own.error

    @wraps(update)
    def call(agent: Capturing, batch: Transitions) -> Any:
        result, batch.error = graphs_for(agent, batch).update(with_errors, batch, agent=agent)
        return result

    return cast(Update, call)


def graphs_for(agent: Any, batch: Transitions) -> Graphs:
    """A user's flow may give every batch another size, and each size would be recorded."""
    return agent.graphs if len(batch.reward) == agent.config.batch_size else EAGER


def attach_graphs(agent: Any) -> Graphs:
    """The graphs that the agent's options ask for, which its learner and its model then use."""
    config = agent.unwrapped.config
    capture = getattr(config, "capture", None)
    graphs = Graphs(agent.spec.device, capture=capture, compile=getattr(config, "compile", False))
    for part in agent.modules():
        if isinstance(part, Capturing):
            part.graphs = graphs
    return graphs

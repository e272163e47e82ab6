"""Agents and flows from their names."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig, OnPolicyConfig
from reverie.agents.impala import ActorsConfig
from reverie.core.devices import using_threads
from reverie.core.errors import ReverieError
from reverie.core.options import nest
from reverie.core.parts import Part
from reverie.core.process_settings import in_float32
from reverie.core.protocols import Env
from reverie.core.records import Spec
from reverie.core.seeding import child_seed, forked
from reverie.experiment.recipe import choose_agent, merge
from reverie.experiment.run_config import RunConfig
from reverie.flows import FLOWS
from reverie.flows.base import Flow
from reverie.flows.distributed import Distributed


def make_agent(agent: Any, spec: Spec, *, seed: int = 0, **options: Any) -> Agent:
    """Build an agent from its name, class or config object, with first weights that follow from `seed`.

    No preset applies: a spec does not say which task it is.
    """
    choice = choose_agent(agent)
    config = choice.source.Config(**merge(choice.options, nest(options)))
    seed = child_seed(RunConfig(seed=seed).seed, "weights")
    # On the CPU and one thread, the weights are the same whatever the run goes on to use.
    with forked(torch.device("cpu"), seed), using_threads(1), in_float32():
        built: Agent = choice.source(spec, config)
    return built.to(spec.device).eval()


def make_flow(choice: Any, env: Env, agent: Agent, open_env: Callable[[], Env] | None = None) -> Flow:
    """The chosen flow; with `auto`, the one that the agent asks for. `open_env` is for its actors."""
    part = Part.choose("flow", FLOWS, choice, "auto")
    if part.source is None:
        part = Part.choose("flow", FLOWS, {"name": _usual_flow(agent), **part.options})
    takes_actors = inspect.isclass(part.source) and issubclass(part.source, Distributed)
    if _has_actors(agent.unwrapped) and not takes_actors:
        raise ReverieError(f"The flow {part.name} collects in this process. Set actors=0.")
    with in_float32():
        flow = part.build(env, agent, open_env) if takes_actors else part.build(env, agent)
    if not isinstance(flow, Flow):
        raise ReverieError(f"The flow {part.name} is not a subclass of reverie.Flow.")
    return flow


def _has_actors(agent: Agent) -> bool:
    return isinstance(agent.config, ActorsConfig) and agent.config.actors > 0


def _usual_flow(agent: Agent) -> Any:
    # From the class, where a function stays unbound, unless the agent's settings decide.
    flow = agent.flow if isinstance(type(agent).flow, property) else type(agent).flow
    if flow is not None:
        return flow
    if _has_actors(agent):
        return "distributed"
    if isinstance(agent.config, OnPolicyConfig | OffPolicyConfig):
        return "on-policy" if isinstance(agent.config, OnPolicyConfig) else "off-policy"
    raise ReverieError(
        f"{type(agent).__name__} has no flow. Derive its Config from OnPolicyConfig or OffPolicyConfig, "
        "or pass flow=."
    )

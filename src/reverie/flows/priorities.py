"""Prioritised replay in an off-policy flow: building the buffer, annealing beta, and writing errors back."""

from typing import Any

from reverie.agents.aliases import contradiction
from reverie.agents.base import Agent, OffPolicyConfig
from reverie.core.counters import Counters
from reverie.core.errors import ReverieError
from reverie.core.options import plain
from reverie.core.protocols import Prioritized
from reverie.core.records import Spec
from reverie.storage.hindsight import Hindsight, PrioritizedHindsight
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay

WITH_PRIORITIES = {
    Replay: PrioritizedReplay,
    PrioritizedReplay: PrioritizedReplay,
    Hindsight: PrioritizedHindsight,
}


def build_replay(spec: Spec, config: OffPolicyConfig, built: Any = None) -> Any:
    """The configured storage, or one that was `built` beforehand, with the agent's priority options."""
    storage, choice = built, config.storage
    if storage is None:
        spec = spec.for_storage(config.storage_device)
        if config.prioritized and choice.is_factory and choice.source in WITH_PRIORITIES:
            storage = WITH_PRIORITIES[choice.source](spec, **choice.keywords())
        else:
            storage = choice.build(spec)
    if config.prioritized and not isinstance(storage, Prioritized):
        raise ReverieError(
            f"prioritized needs a storage with `reprioritize`, not a {type(storage).__name__}."
        )
    if isinstance(storage, PrioritizedReplay):
        _fill_in_options(storage, config)
    return storage


def anneal_beta(storage: Any, counters: Counters) -> None:
    if isinstance(storage, PrioritizedReplay):
        storage.step_schedules(counters)


def write_back(batch: Any, sources: list[tuple[Any, int]], agent: Agent) -> None:
    """Turn the errors of an update into priorities, in the storages that the batch's rows came from."""
    if getattr(batch, "index", None) is None:
        return
    if batch.error is None:
        raise ReverieError(
            f"{type(agent).__name__} cannot learn from priorities: its update must reduce "
            "the loss with batch.weighted_mean(losses, errors)."
        )
    if batch.error.shape != batch.index.shape:
        raise ReverieError(
            f"weighted_mean needs one error for each of the {len(batch.index)} transitions, "
            f"but {type(agent).__name__} gave it the shape {list(batch.error.shape)}."
        )
    storages, sizes = zip(*sources, strict=True)
    for storage, index, errors in zip(
        storages, batch.index.split(sizes), batch.error.split(sizes), strict=True
    ):
        agent.graphs.call(storage.reprioritize, index, errors)


def _fill_in_options(storage: PrioritizedReplay, config: OffPolicyConfig) -> None:
    """A storage keeps what it was given, and the agent must not say otherwise."""
    defaults = OffPolicyConfig()
    is_set = {}
    for name, own in storage.given.items():
        option = f"priority_{name}"
        agents = plain(getattr(config, option))
        is_set[name] = agents != plain(getattr(defaults, option))
        if own is not None and is_set[name] and agents != own:
            raise contradiction(option, agents, f"storage.{name}", own)
    if storage.given["alpha"] is None and is_set["alpha"]:
        storage.alpha = config.priority_alpha
    if storage.given["beta"] is None and (is_set["beta"] or config.prioritized):
        storage.beta_schedule = config.priority_beta

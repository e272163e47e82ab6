"""Recorded steps, stored as if they had just been taken. None of them counts as a step of the run."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from reverie.agents.costs import cost_limit_of
from reverie.core import tree
from reverie.core.errors import ReverieError
from reverie.core.protocols import declares
from reverie.flows.base import Flow
from reverie.storage.replay import Replay
from reverie.storage.trajectories import Trajectory, as_ticks, assign_to_slots, most_rows


@runtime_checkable
class TakesDemos(Protocol):
    def take_demos(self, trajectories: Sequence[Trajectory]) -> None: ...


def store_demos(flow: Flow, trajectories: Sequence[Trajectory]) -> None:
    storage = flow.storage
    spec = getattr(storage, "spec", flow.env.spec)
    assigned = assign_to_slots(trajectories, spec.num_envs)
    if isinstance(storage, Replay) and most_rows(assigned) > storage.held:
        raise ReverieError(
            f"The demos do not fit the replay. Raise storage.capacity from {storage.capacity:,} "
            f"to at least {most_rows(assigned) * spec.num_envs:,}."
        )
    lacking = {key for key in spec.info_keys for each in trajectories if key not in each.info}
    if spec.cost_key in lacking and cost_limit_of(flow.agent.config) is not None:
        raise ReverieError(
            f"cost_limit needs the demos' costs. Name them as columns.cost, or infos/{spec.cost_key}."
        )
    if lacking and declares(storage, "relabels_goals"):
        raise ReverieError(
            f"The demos' infos lack {min(lacking)}, which hindsight replay's rewards may need."
        )
    # A subclass of the replay, or a bonus, may do more with each tick.
    is_plain = type(storage).add is Replay.add and flow.attached_hooks.get("bonuses") is None
    for decisions, steps in as_ticks(assigned, spec):
        flow.observe_steps(steps)
        if is_plain:
            storage.extend(decisions, steps)
            continue
        for tick in range(int(steps.ready.any(1).sum())):
            flow.collector.store(*tree.map_leaves(lambda leaf, tick=tick: leaf[tick], (decisions, steps)))

"""Recorded steps, stored as if they had just been taken. None of them counts as a step of the run."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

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
    if lacking and declares(storage, "relabels_goals"):
        raise ReverieError(
            f"The demos' infos lack {min(lacking)}, which hindsight replay's rewards may need."
        )
    for decisions, steps in as_ticks(assigned, spec):
        flow.observe_steps(steps)
        for tick in range(int(steps.ready.any(1).sum())):
            flow.collector.store(*tree.map_leaves(lambda leaf, tick=tick: leaf[tick], (decisions, steps)))

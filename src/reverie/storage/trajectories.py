"""Recorded experience as plain arrays, and as the ticks that a storage takes."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from reverie.core import masks, spaces, tree
from reverie.core.protocols import State
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree
from reverie.storage.replay import Replay

NUMBERS_AT_ONCE = 2**22


@dataclass(kw_only=True)
class Trajectory:
    """T decisions in a row, of one episode, as tensors on the CPU. `obs` and `info` have T + 1 rows."""

    obs: Tree
    action: Tree
    reward: torch.Tensor
    cont: torch.Tensor
    info: dict[str, torch.Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.reward)


def from_replay_state(state: State, frame_stack: int) -> Iterator[Trajectory]:
    """What a stored `Replay` holds. Of a frame stack, that is the single frames."""
    columns = state["columns"]
    slots = len(state["written"])
    ring = len(columns["reward"]) // slots
    held = ring - (frame_stack - 1)
    for slot, written in enumerate(state["written"].tolist()):
        places = torch.arange(max(written - held, 0), written) % max(ring, 1) * slots + slot
        starts = columns["first"][places].nonzero().squeeze(1)
        for rows in places.tensor_split(starts):
            if len(rows) > 1:
                seen = tree.take({name: columns[name] for name in ("obs", "info")}, rows)
                done = tree.take({name: columns[name] for name in ("action", "reward", "cont")}, rows[1:])
                yield Trajectory(**seen, **done)


def assign_to_slots(trajectories: Sequence[Trajectory], slots: int) -> list[list[Trajectory]]:
    """Each goes, whole, to the slot that has the fewest rows so far."""
    per_slot: list[list[Trajectory]] = [[] for _ in range(slots)]
    rows = np.zeros(slots, np.int64)
    for trajectory in trajectories:
        slot = int(rows.argmin())
        per_slot[slot].append(trajectory)
        rows[slot] += len(trajectory) + 1
    return per_slot


def most_rows(per_slot: list[list[Trajectory]]) -> int:
    return max(sum(len(trajectory) + 1 for trajectory in assigned) for assigned in per_slot)


def replay_for(trajectories: Sequence[Trajectory], spec: Spec) -> Replay:
    """An empty one, with just the room for them."""
    return Replay(spec, capacity=spec.num_envs * most_rows(assign_to_slots(trajectories, spec.num_envs)))


def filled_replay(trajectories: Sequence[Trajectory], spec: Spec) -> Replay:
    replay = replay_for(trajectories, spec)
    for block in as_ticks(assign_to_slots(trajectories, spec.num_envs), spec):
        replay.extend(*block)
    return replay


def digest_of(replay: Replay) -> str:
    """The SHA-256 of the steps that it holds. The form of the file that they came from does not count."""
    digest = hashlib.sha256()
    columns = replay.state_dict()["columns"]
    for name in ("obs", "action", "reward", "cont", "first", "info"):
        for leaf in tree.leaves(columns[name]):
            # NaN has several forms.
            digest.update((leaf.nan_to_num() if name == "info" else leaf).numpy(force=True).data)
    return digest.hexdigest()


def as_ticks(per_slot: list[list[Trajectory]], spec: Spec) -> Iterator[tuple[Decision, Step]]:
    """`[T, N]` blocks of steps, each with the decision that led to it. A slot idles once its rows are out."""
    blank = _blank_row(per_slot, spec)
    numbers = sum(leaf.numel() for leaf in tree.leaves(blank)) * len(per_slot)
    length = most_rows(per_slot)
    block = min(max(NUMBERS_AT_ONCE // numbers, 1), length)
    streams = [_blocks(assigned, spec, blank, block) for assigned in per_slot]
    for _ in range(0, length, block):
        rows = tree.map_leaves(
            lambda *slots: torch.stack(slots, dim=1), *[next(stream) for stream in streams]
        )
        rows = tree.to_device(rows, spec.device)
        yield Decision(rows.pop("action")), Step(**rows)


def _blank_row(per_slot: list[list[Trajectory]], spec: Spec) -> dict[str, Tree]:
    cpu = torch.device("cpu")
    info = {key: torch.full((1,), torch.nan) for key in spec.info_keys}
    if any(masks.KEY in trajectory.info for assigned in per_slot for trajectory in assigned):
        info[masks.KEY] = torch.ones(1, sum(masks.choice_counts(spec.action_space)), dtype=torch.bool)
    flags = {name: torch.zeros(1, dtype=torch.bool) for name in ("first", "last", "ready")}
    return flags | {
        "obs": spaces.blank(spec.observation_space, 1, cpu),
        "action": spaces.blank(spec.action_space, 1, cpu),
        "reward": torch.zeros(1),
        "cont": torch.ones(1),
        "info": info,
    }


def _blocks(assigned: list[Trajectory], spec: Spec, blank: Tree, size: int) -> Iterator[Tree]:
    """One slot's rows, `size` at a time, and then blank ones for ever."""
    waiting: list[Tree] = []
    room = size
    for trajectory in assigned:
        start = 0
        while start <= len(trajectory):
            rows = torch.arange(start, min(start + room, len(trajectory) + 1))
            waiting.append(_rows(trajectory, rows, spec, blank))
            start += len(rows)
            room -= len(rows)
            if not room:
                yield tree.concatenate(*waiting)
                waiting, room = [], size
    yield tree.concatenate(*waiting, tree.tile(blank, room))
    while True:
        yield tree.tile(blank, size)


def _rows(trajectory: Trajectory, rows: torch.Tensor, spec: Spec, blank: Tree) -> Tree:
    first = rows == 0
    led_here = {name: getattr(trajectory, name) for name in ("action", "reward", "cont")}
    outcome = tree.take(led_here, (rows - 1).clamp(min=0))
    outcome = tree.select(~first, outcome, {name: blank[name] for name in outcome})
    info = tree.tile(blank["info"], len(rows))
    info = info | {key: values[rows] for key, values in trajectory.info.items() if key in info}
    return outcome | {
        "obs": tree.map_leaves(
            lambda held, like: _shown(held, like, rows, spec), trajectory.obs, blank["obs"]
        ),
        "info": info,
        "first": first,
        "last": rows == len(trajectory),
        "ready": torch.ones_like(first),
    }


def _shown(held: torch.Tensor, like: torch.Tensor, rows: torch.Tensor, spec: Spec) -> torch.Tensor:
    """Single frames are stacked, if the env stacks them."""
    if held.dim() == like.dim():
        return held[rows]
    frames = rows.unsqueeze(1) + torch.arange(1 - spec.frame_stack, 1)
    stacks = held[frames.clamp(min=0)]
    if spec.frame_padding == "zero":
        stacks[frames < 0] = 0
    return stacks

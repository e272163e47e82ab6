"""The replay buffer: a ring for each slot, sampled uniformly over all valid transitions."""

import math
from typing import Any

import torch
from torch import Tensor

from reverie.core import action_history, masks, tree
from reverie.core.errors import ReverieError
from reverie.core.protocols import State, declares
from reverie.core.records import EPISODIC, Decision, Moves, Rollout, Spec, Step, Transitions
from reverie.core.tree import Tree
from reverie.storage.table import Table, check_room, row_of, row_template, size_of

DEFAULT_CAPACITY = 1_000_000
DEFAULT_BYTES = 2**31
SMALLEST_RING = 3


class Replay:
    """Holds the newest rows, divided evenly among the slots.

    Of a frame stack it keeps only the newest frame. Rows are numbered by a slot's writes; row k lies at k
    modulo the ring's length.

    `capacity`: The rows that it holds; by default a million, or as many as fit in 2 GiB.
    """

    counts_in_tensor = True

    def __init_subclass__(cls) -> None:
        if "__len__" in vars(cls):
            cls.counts_in_tensor = False

    def __init__(self, spec: Spec, *, capacity: int | None = None) -> None:
        self.spec = spec
        template = row_template(spec)
        template["obs"] = self._newest_frame(template["obs"])
        # `ordinal` counts a slot's transitions up to a row. `ends` goes the other way, in a ring of its own.
        template["ordinal"] = template["ends"] = torch.zeros(1, dtype=torch.int64)
        if spec.frame_stack > 1:
            template["age"] = torch.zeros(1, dtype=torch.int64)
        if capacity is None:
            capacity = max(min(DEFAULT_CAPACITY, DEFAULT_BYTES // size_of(template)), 1)
        if capacity < 1:
            raise ReverieError(f"storage.capacity must be at least 1, not {capacity}.")
        self.capacity = capacity
        self.held = max(math.ceil(capacity / spec.num_envs), SMALLEST_RING)
        # The oldest row that is held still needs its earlier frames.
        self.ring = self.held + spec.frame_stack - 1
        check_room(template, self.ring, spec, f"A replay of {capacity:,} steps", "Lower storage.capacity")
        self.table = Table(template, self.ring, spec.num_envs, spec.device, spec.storage_device)
        self.written = torch.zeros(spec.num_envs, dtype=torch.int64, device=spec.device)
        self.transitions = torch.zeros_like(self.written)
        self.age = torch.zeros_like(self.written)
        self.shows_windows = False
        """Whether a batch comes with its `window`, for bonuses."""
        self._totals = torch.zeros_like(self.written)
        """The transitions held by the slots up to each one."""

    def add(self, decision: Decision, step: Step) -> None:
        row = row_of(decision, step, self.spec.info_keys)
        if self.spec.frame_stack > 1:
            age = torch.where(step.first, 0, self.age + 1)
            self.age.copy_(torch.where(step.ready, age, self.age))
            row |= {"obs": self._newest_frame(step.obs), "age": self.age}
        valid = step.ready & ~step.first
        self.table.write(self.table.place_if(valid, self.transitions % self.ring), {"ends": self.written})
        self.transitions += valid
        row["ordinal"] = self.transitions
        self.table.write(self.table.place_if(step.ready, self.written % self.ring), row)
        self.written += step.ready
        self._count_held()

    def extend(self, decisions: Decision, steps: Step) -> None:
        """As `add`, for `[T, N]` ticks at once. They must not go round the ring."""
        valid = steps.ready & ~steps.first
        rows = self.written + steps.ready.cumsum(0) - 1
        ordinals = self.transitions + valid.cumsum(0)
        flat = tree.map_leaves(lambda leaf: leaf.flatten(0, 1), (decisions, steps))
        columns = row_of(*flat, self.spec.info_keys) | {"ordinal": ordinals.flatten()}
        if self.spec.frame_stack > 1:
            began = torch.where(steps.first & steps.ready, rows, self.written - 1 - self.age).cummax(0).values
            columns |= {"obs": self._newest_frame(columns["obs"]), "age": (rows - began).flatten()}
            self.age.copy_(rows[-1] - began[-1])
        self.table.write(
            self.table.place_if(valid, (ordinals - 1) % self.ring).flatten(), {"ends": rows.flatten()}
        )
        self.table.write(self.table.place_if(steps.ready, rows % self.ring).flatten(), columns)
        self.written.copy_(rows[-1] + 1)
        self.transitions.copy_(ordinals[-1])
        self._count_held()

    def episodes(self) -> tuple[Tensor, Tensor, Tensor]:
        """The slot, the first row and the steps of each episode, as far as it is held."""
        slots, rows = self._locate(torch.arange(len(self), device=self.spec.device))
        begins = ((rows != rows.roll(1) + 1) | (slots != slots.roll(1))).nonzero().squeeze(1)
        return slots[begins], rows[begins] - 1, begins.diff(append=begins.new_tensor([len(rows)]))

    def __len__(self) -> int:
        """The number of transitions that can be sampled."""
        return int(self.count_transitions())

    def count_transitions(self) -> Tensor:
        return self._totals[-1]

    def sample(self, n: int, n_step: int = 1) -> Transitions:
        """`n` transitions, drawn with replacement, each with a window of up to `n_step` steps."""
        return self.sample_evenly(n, n_step)

    def draw(self, n: int) -> tuple[Tensor, Tensor]:
        """The slots and the end rows of `n` transitions, as `sample` chooses them."""
        return self._draw(n)

    def rows_from(self, slots: Tensor, starts: Tensor, length: int) -> tuple[dict[str, Tree], Tensor]:
        """The `obs`, `action` and `first` of `length` rows from each start, one run after another.

        Also returns `[runs, length]` marks of the rows that are held. The nearest stands in for any other.
        """
        rows = starts.unsqueeze(1) + torch.arange(length, device=starts.device)
        written = self.written.index_select(0, slots).unsqueeze(1)
        held = rows.clamp((written - self.held).clamp(min=0), written - 1)
        slots = slots.repeat_interleave(length)
        columns = {name: self.table.columns[name] for name in ("action", "first")}
        found = tree.take(columns, self._place(slots, held.flatten()))
        return found | {"obs": self._observations(slots, held.flatten())}, held == rows

    def sample_evenly(self, n: int, n_step: int = 1) -> Transitions:
        """As `sample`, but whatever the priorities, if a subclass has any."""
        return self.transitions_at(*self._draw(n), n_step)

    def everything(self, n_step: int = 1, *, most: int | None = None) -> Transitions:
        """Every transition that is held, slot after slot and oldest first; or `most`, none of them twice."""
        numbers = torch.arange(len(self), device=self.spec.device)
        if most is not None and len(numbers) > most:
            numbers = torch.randperm(len(numbers), device=self.spec.device)[:most].sort().values
        return self.transitions_at(*self._locate(numbers), n_step)

    def sample_sequences(self, n: int, length: int) -> Rollout:
        """`n` runs of `length` rows, after a row 0 from which a transition starts. They may span episodes."""
        return self._sequences(*self._draw(n), length)

    def newest(self, counts: Tensor) -> Rollout:
        """Each slot's newest `counts[slot]` rows, after the row before them, as far as they are held."""
        counts = torch.minimum(counts, self.written.clamp(max=self.held) - 1).clamp(min=0)
        slots = torch.arange(len(counts), device=self.spec.device)
        return self._sequences(slots, self.written - counts, int(counts.max()))

    def _sequences(self, slots: Tensor, rows: Tensor, length: int) -> Rollout:
        n = len(slots)
        rows = rows + torch.arange(-1, length, device=self.spec.device).unsqueeze(1)
        newest = self.written[slots] - 1
        written = rows <= newest
        rows = torch.minimum(rows, newest).flatten()
        slots = slots.repeat(length + 1)
        names = ("action", "extras", "reward", "cont", "first", "last", "info")
        flat = tree.take({name: self.table.columns[name] for name in names}, self._place(slots, rows))
        flat["obs"] = self._observations(slots, rows)
        found = tree.map_leaves(lambda leaf: leaf.unflatten(0, (length + 1, n)), flat)
        decisions = Decision(found.pop("action"), found.pop("extras"))
        valid = written & ~found["first"]
        valid[0] = False
        return Rollout(steps=Step(**found, ready=written), decisions=decisions, valid=valid)

    def _count_held(self) -> None:
        """The oldest row held ends no transition."""
        oldest = (self.written - self.held).clamp_(min=0)
        lost = self.table.columns["ordinal"].index_select(0, self.table.place(oldest % self.ring))
        self._totals.copy_((self.transitions - lost).cumsum(0))

    def _draw(self, n: int) -> tuple[Tensor, Tensor]:
        numbers = torch.randint(2**62, (n,), device=self.spec.device)
        return self._locate(numbers % self._totals[-1])

    def _locate(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The slot and the end row of each transition, numbered through all slots."""
        totals = self._totals
        slots = torch.searchsorted(totals, numbers, right=True)
        ordinals = numbers + (self.transitions - totals).index_select(0, slots)
        return slots, self.table.columns["ends"].index_select(0, self._place(slots, ordinals))

    def _place(self, slots: Tensor, rows: Tensor) -> Tensor:
        return self.table.place(rows % self.ring, slots)

    def transitions_at(self, slots: Tensor, rows: Tensor, n_step: int) -> Transitions:
        columns = self.table.columns
        places = self._place(slots, rows)
        if n_step == 1:
            window = places.unsqueeze(1)
            valid = torch.ones_like(window, dtype=torch.bool)
            reached = rows
        else:
            ahead = rows.unsqueeze(1) + torch.arange(n_step, device=self.spec.device)
            window = self._place(slots.unsqueeze(1), ahead)
            written = ahead < self.written.index_select(0, slots).unsqueeze(1)
            valid = (written & ~columns["first"][window]).cumprod(1).bool()
            reached = rows + valid.sum(1) - 1
        info = {key: value for key, value in columns["info"].items() if key != masks.KEY}
        return Transitions(
            obs=self._observations(slots, rows - 1),
            action=tree.take(columns["action"], places),
            reward=columns["reward"][window],
            cont=columns["cont"][window],
            valid=valid,
            next_obs=self._observations(slots, reached),
            extras=tree.take(columns["extras"], places),
            info=tree.take(info, places),
            action_mask=self._mask(slots, rows - 1),
            next_action_mask=self._mask(slots, reached),
            cost=info[self.spec.cost_key][window] if self.spec.cost_key in info else None,
            window=self._window(slots, rows, valid) if self.shows_windows else None,
        )

    def _window(self, slots: Tensor, rows: Tensor, valid: Tensor) -> Moves:
        """Where a window has ended, its last valid step is repeated."""
        rows = (rows.unsqueeze(1) + valid.cumsum(1) - 1).flatten()
        slots = slots.repeat_interleave(valid.shape[1])
        columns = self.table.columns
        episodic = {name: column for name, column in columns["extras"].items() if name.startswith(EPISODIC)}
        action, episodic = tree.take((columns["action"], episodic), self._place(slots, rows))
        before, after = self._observations(slots, rows - 1), self._observations(slots, rows)
        return Moves(obs=before, action=action, next_obs=after, episodic=episodic)

    def _mask(self, slots: Tensor, rows: Tensor) -> Tensor | None:
        column = self.table.columns["info"].get(masks.KEY)
        return None if column is None else masks.or_all(column.index_select(0, self._place(slots, rows)))

    def _observations(self, slots: Tensor, rows: Tensor) -> Tree:
        columns = self.table.columns
        places = self._place(slots, rows)
        depth = self.spec.frame_stack
        if depth == 1:
            return self.table.take(columns["obs"], places)
        back = torch.arange(depth - 1, -1, -1, device=self.spec.device)
        age = columns["age"].index_select(0, places).unsqueeze(1)
        frame_places = self._place(slots.unsqueeze(1), rows.unsqueeze(1) - torch.minimum(back, age))
        if self.spec.frame_padding == "zero":
            frame_places.masked_fill_(back > age, self.table.zeros)
        own, history = action_history.split(self.spec, columns["obs"])
        frames = self.table.take(own, frame_places.flatten())
        stacks = tree.map_leaves(lambda leaf: leaf.unflatten(0, frame_places.shape), frames)
        return action_history.join(self.spec, stacks, self.table.take(history, places))

    def _newest_frame(self, obs: Tree) -> Tree:
        if self.spec.frame_stack == 1:
            return obs
        own, history = action_history.split(self.spec, obs)
        return action_history.join(self.spec, tree.map_leaves(lambda frames: frames[:, -1], own), history)

    def state_dict(self) -> State:
        """Views of the rows that were written, so that a checkpoint needs no second copy."""
        counters = {"written": self.written, "transitions": self.transitions, "age": self.age}
        return {"columns": self.table.leading(int(self.written.max())), **counters}

    def load_state_dict(self, state: State) -> None:
        # An empty state brings no rows, but the count of transitions reads each slot's row 0.
        self.table.columns["ordinal"][: self.spec.num_envs] = 0
        self.table.load(state["columns"])
        self.written.copy_(state["written"])
        self.transitions.copy_(state["transitions"])
        self.age.copy_(state["age"])
        self._count_held()


def count_transitions(storage: Any) -> Tensor | int:
    return storage.count_transitions().cpu() if declares(storage, "counts_in_tensor") else len(storage)

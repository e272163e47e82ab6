"""A sample of a run's first steps, in which the doctor looks for a hidden state."""

import torch
from gymnasium.spaces import flatdim
from torch import Tensor

from reverie.compile.control import when
from reverie.core import spaces, tree
from reverie.core.protocols import State
from reverie.core.records import Spec
from reverie.flows.collector import Collector
from reverie.nets.actions import ActionFeatures

MOST_ROWS = 2048
MOST_SLOTS = 8
MOST_NUMBERS = 64


class FirstSteps:
    """The first ticks of a few slots, as features. The actions are still much at random then."""

    def __init__(self, spec: Spec, unread_keys: tuple[str, ...]) -> None:
        self._obs = ActionFeatures(spaces.without(spec.observation_space, unread_keys)).to(spec.device)
        self._action = ActionFeatures(spec.action_space).to(spec.device)
        self._widths = {
            "ready": 1,
            "first": 1,
            "reward": 1,
            "action": self._action.size,
            "obs": self._obs.size,
        }
        self._slots = min(spec.num_envs, MOST_SLOTS)
        self._ticks = MOST_ROWS // self._slots
        # The last tick is a spare one, which takes the writes once the others are filled.
        self._rows = torch.zeros(self._ticks + 1, self._slots, sum(self._widths.values()), device=spec.device)
        self._count = torch.zeros(1, dtype=torch.int64, device=spec.device)

    @staticmethod
    def suits(spec: Spec, unread_keys: tuple[str, ...]) -> bool:
        seen = spaces.without(spec.observation_space, unread_keys)
        return flatdim(seen) + flatdim(spec.action_space) <= MOST_NUMBERS

    def add(self, collector: Collector) -> None:
        # On a GPU, writing costs less than asking.
        may_ask = self._count.is_cpu and not collector.graphs.makes_gpu_graphs
        is_open: Tensor | bool = self._count[0] < self._ticks if may_ask else True
        when(is_open, lambda: collector.graphs.call(self._write_latest, collector=collector))

    def _write_latest(self, *, collector: Collector) -> None:
        step = collector.step
        given = (step.ready, step.first, step.reward, collector.pending.action, step.obs)
        *flags, action, obs = tree.map_leaves(lambda leaf: leaf[: self._slots], given)
        row = tree.flatten_rows((*flags, self._action(action), self._obs(obs)))
        self._rows.index_copy_(0, self._count, row.unsqueeze(0))
        self._count.add_(1).clamp_(max=self._ticks)

    def state_dict(self) -> State:
        columns = self._rows[: int(self._count)].split(list(self._widths.values()), dim=2)
        return dict(zip(self._widths, columns, strict=True))

    def load_state_dict(self, state: State) -> None:
        rows = torch.cat([state[name] for name in self._widths], dim=2)
        self._rows[: len(rows)] = rows
        self._count.fill_(len(rows))

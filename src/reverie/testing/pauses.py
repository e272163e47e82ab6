"""An env whose slots idle at random, and show garbage while they do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.protocols import Env
from reverie.core.records import Step
from reverie.core.seeding import child_seed
from reverie.core.tree import Tree


class Pauses:
    """Makes one slot of each one-slot env, and holds each result back with probability `idle` a tick.

    Slot i plays the same episodes whatever `idle` is, given the same actions.
    """

    def __init__(self, envs: Sequence[Env], idle: float = 0.5) -> None:
        self.envs = envs
        self.idle = idle
        self.spec = replace(envs[0].spec, num_envs=len(envs))

    def reset(self, seed: int) -> Step:
        self._generator = np.random.default_rng(seed)
        self._results = [env.reset(child_seed(seed, slot)) for slot, env in enumerate(self.envs)]
        return self._show()

    def step(self, action: Tree) -> Step:
        for slot in np.flatnonzero(self._shown).tolist():
            self._results[slot] = self.envs[slot].step(tree.take(action, torch.tensor([slot])))
        return self._show()

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _show(self) -> Step:
        self._shown = self._generator.random(len(self.envs)) >= self.idle
        results = tree.concatenate(*self._results)
        ready = torch.tensor(self._shown, device=self.spec.device) & results.ready
        return replace(tree.select(ready, results, tree.map_leaves(_garbage, results)), ready=ready)


def _garbage(like: Tensor) -> Tensor:
    return torch.full_like(like, torch.nan if like.is_floating_point() else 99)

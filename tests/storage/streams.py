"""Random streams of steps, with a plain record of what each slot was shown."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete

from reverie.core.records import Decision, Spec
from tests.envs.toy_envs import step_of


@dataclass
class Row:
    """`number` is unique, and is also the row's newest frame, its action and its reward."""

    number: int
    kind: str
    frames: list[int]


class Stream:
    """Slots of unequal pace, whose episodes terminate, are truncated, or crash with no `last`."""

    def __init__(self, seed, paces=(1.0, 0.6, 0.15), depth=1, padding="repeat"):
        self.generator = np.random.default_rng(seed)
        self.paces = paces
        self.shape = (depth,) if depth > 1 else ()
        self.spec = Spec(
            observation_space=Dict({"frames": Box(0, np.inf, self.shape)}),
            action_space=Discrete(10**6),
            num_envs=len(paces),
            frame_stack=depth,
            frame_padding=padding,
            info_keys=("number",),
        )
        self.rows = [[] for _ in paces]
        self.count = 0

    def feed(self, *storages):
        rows = [self._next_row(slot) for slot in range(len(self.paces))]
        numbers = torch.tensor([row.number for row in rows])
        frames = torch.tensor([row.frames for row in rows]).float().reshape(-1, *self.shape)
        step = step_of([row.kind for row in rows], reward=numbers.float(), info={"number": numbers})
        step.obs = {"frames": frames}
        for storage in storages:
            storage.add(Decision(numbers, {"negated": -numbers}), step)

    def _next_row(self, slot):
        depth = self.spec.frame_stack
        if self.generator.random() >= self.paces[slot]:
            return Row(-1, "-", [np.nan] * depth)
        rows = self.rows[slot]
        self.count += 1
        over = not rows or rows[-1].kind in "tc"
        kind = "f" if over else self.generator.choice(list("mmmmmmmtcf"))
        filler = self.count if self.spec.frame_padding == "repeat" else 0
        past = [filler] * (depth - 1) if kind == "f" else rows[-1].frames[1:]
        rows.append(Row(self.count, kind, [*past, self.count]))
        return rows[-1]

    def windows(self, held, n_step=1):
        """Each transition among a slot's newest `held` rows, as its start and the rows that follow."""
        found = []
        for rows in self.rows:
            rows = rows[-held:]
            for k in range(1, len(rows)):
                window = []
                for row in rows[k : k + n_step]:
                    if row.kind == "f":
                        break
                    window.append(row)
                if window:
                    found.append((rows[k - 1], window))
        return found

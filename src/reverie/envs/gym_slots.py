"""Gymnasium or PettingZoo envs, stepped in this process as the slots of an `Env`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from reverie.core.protocols import State
from reverie.core.records import Step
from reverie.core.tree import Tree
from reverie.envs.simulators import Simulators, obstacle_to_replay, warn_of_abandoned, world_kind
from reverie.envs.slot_arrays import SlotArrays
from reverie.envs.worlds import GymWorld


class GymSlots:
    """A `live` env is never replayed: after a restore it starts a new episode."""

    def __init__(
        self,
        envs: Sequence[Any],
        device: torch.device,
        info_keys: tuple[str, ...] = (),
        live: bool = False,
        action_masks: bool = True,
    ) -> None:
        self.live = live
        one = (world_kind(envs[0]) or GymWorld).spec_of(envs[0])
        self.spec = replace(one, num_envs=one.num_envs * len(envs), device=device, info_keys=info_keys)
        self.arrays = SlotArrays(self.spec, action_masks)
        self.simulators = Simulators(envs, self.arrays, one.num_envs, live=live)

    def reset(self, seed: int) -> Step:
        self.arrays.episode[:] = -1
        self.simulators.abandon(seed)
        self.simulators.tick()
        return self.arrays.step()

    def step(self, action: Tree) -> Step:
        self.arrays.put_actions(action)
        self.simulators.tick()
        return self.arrays.step()

    def step_in_place(self, action: Tree) -> Step:
        """As `step`, for the CPU. It gives the same `Step` again, and so copies nothing."""
        self.arrays.put_actions_again(action)
        self.simulators.tick()
        return self.arrays.shared_step()

    def close(self) -> None:
        self.simulators.close()

    def state_dict(self) -> State:
        return {"seed": self.simulators.seed, "logs": self.simulators.plain_logs(), "live": self.live}

    def load_state_dict(self, state: State) -> None:
        obstacle = obstacle_to_replay(state, self.live)
        warn_of_abandoned(self.simulators.restore(state["seed"], state["logs"], obstacle))

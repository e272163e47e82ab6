"""Gymnasium or PettingZoo envs, stepped in this process as the slots of an `Env`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from reverie.core.protocols import State
from reverie.core.records import Step
from reverie.core.tree import Tree
from reverie.envs.faults import Faults
from reverie.envs.sandbox import Sandbox
from reverie.envs.simulator import world_kind
from reverie.envs.simulators import Simulators, obstacle_to_replay, warn_of_losses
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
        sandbox: Sandbox | None = None,
    ) -> None:
        self.live = live
        one = (world_kind(envs[0]) or GymWorld).spec_of(envs[0])
        self.spec = replace(one, num_envs=one.num_envs * len(envs), device=device, info_keys=info_keys)
        self.arrays = SlotArrays(self.spec, action_masks)
        self.simulators = Simulators(envs, self.arrays, one.num_envs, sandbox or Sandbox(device), live=live)
        self.faults = Faults(len(envs), live)
        self._seed = 0

    def reset(self, seed: int) -> Step:
        self._seed = seed
        self.arrays.episode[:] = -1
        self.simulators.abandon(seed)
        self.faults.judge(self.simulators.tick())
        return self.arrays.step()

    def step(self, action: Tree) -> Step:
        self.arrays.put_actions(action)
        self._tick()
        return self.arrays.step()

    def step_in_place(self, action: Tree) -> Step:
        """As `step`, for the CPU. It gives the same `Step` again, and so copies nothing."""
        self.arrays.put_actions_again(action)
        self._tick()
        return self.arrays.shared_step()

    def _tick(self) -> None:
        self.faults.note_tick(self.simulators.tick(), self.arrays)

    def close(self) -> None:
        self.simulators.close()

    def own_state(self) -> Any:
        return self.simulators.own_state()

    def load_own_state(self, state: Any, seeds_anew: bool) -> list[str]:
        return self.simulators.load_own_state(state, seeds_anew)

    def state_dict(self) -> State:
        return {"seed": self._seed, "logs": self.simulators.logs(), "live": self.live}

    def load_state_dict(self, state: State) -> None:
        self._seed = state["seed"]
        for copy in self.simulators.copies:
            copy.may_be_hardware |= state["live"]
        obstacle = obstacle_to_replay(state, self.live)
        warn_of_losses(self.simulators.restore(state["seed"], state["logs"], obstacle))

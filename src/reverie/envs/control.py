"""A classic control task on any number of slots, in a few array operations a tick."""

import math

import torch
from torch import Tensor

from reverie.compile.control import when
from reverie.core.devices import widest_float
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.envs.control_tasks import TASKS, Task


class ControlEnv:
    can_be_captured = True
    never_idles = True

    def __init__(self, task: Task, num_envs: int, device: torch.device, max_episode_steps: int) -> None:
        self.task = task
        self.spec = Spec(
            observation_space=task.observation_space,
            action_space=task.action_space,
            num_envs=num_envs,
            device=device,
            max_episode_steps=max_episode_steps,
            task=next((name for name, kind in TASKS.items() if kind is type(task)), None),
        )
        # Only the CPU can look whether a slot starts anew without a trip to the host.
        self.draws_every_tick = device.type != "cpu"
        # The meta device has no generator of its own.
        self.generator = torch.Generator("cpu" if device.type == "meta" else device)
        self.generators = (self.generator,)
        self._dtype = widest_float(device)
        low, high = torch.tensor(task.start_ranges, dtype=self._dtype, device=device).T[..., None]
        self._start_low = low
        self._start_span = high - low
        self.state = torch.zeros(len(low), num_envs, dtype=self._dtype, device=device)
        """`[variables, slots]`, in the order of Gymnasium's `state`."""
        self.elapsed = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.over = torch.ones(num_envs, dtype=torch.bool, device=device)

    def reset(self, seed: int) -> Step:
        self.generator.manual_seed(seed)
        self.over.fill_(True)
        return self.step(torch.zeros_like(self.elapsed))

    @torch.no_grad()
    def step(self, action: Tensor) -> Step:
        first = self.over.clone()
        force = torch.where(first, 0.0, action.to(self._dtype).reshape(first.shape))
        moved, reward, terminal = self.task.advance(list(self.state), force)
        self.state.copy_(torch.stack(moved))
        when(self.draws_every_tick or first.any(), lambda: self._restart(first))
        self.elapsed.add_(1).masked_fill_(first, 0)
        terminal = terminal & ~first
        last = terminal | (self.elapsed >= (self.spec.max_episode_steps or math.inf))
        self.over.copy_(last)
        return Step(
            obs=torch.stack(self.task.observe(list(self.state)), dim=1).float(),
            reward=torch.where(first, 0.0, reward).float(),
            cont=(~terminal).float(),
            first=first,
            last=last,
            ready=torch.ones_like(first),
        )

    def _restart(self, slots: Tensor) -> None:
        noise = torch.rand(
            self.state.shape, generator=self.generator, dtype=self._dtype, device=self.spec.device
        )
        self.state.copy_(torch.where(slots, self._start_low + self._start_span * noise, self.state))

    def close(self) -> None:
        """There is nothing to release."""

    def state_dict(self) -> State:
        return {
            "state": self.state.clone(),
            "elapsed": self.elapsed.clone(),
            "over": self.over.clone(),
            "generator": self.generator.get_state(),
            "device": self.spec.device.type,
        }

    def load_state_dict(self, state: State) -> None:
        self.state.copy_(state["state"])
        self.elapsed.copy_(state["elapsed"])
        self.over.copy_(state["over"])
        if state["device"] == self.spec.device.type:
            self.generator.set_state(state["generator"])
        else:
            self.generator.manual_seed(hash(tuple(state["generator"].tolist())) % 2**31)

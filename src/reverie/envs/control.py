"""A classic control task on any number of slots, in a few array operations a tick."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core.devices import widest_float
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.envs.control_tasks import TASKS, Array, Task


class ControlEnv:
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
        self.xp: Any = np if device.type == "cpu" else torch
        self.can_be_captured = device.type != "cpu"
        # The meta device has no generator of its own.
        self.generator = torch.Generator("cpu" if device.type == "meta" else device)
        self.generators = (self.generator,)
        self._dtype = widest_float(device)
        low, high = torch.tensor(task.start_ranges, dtype=self._dtype, device=device).T[..., None]
        self._start_low = self._array(low)
        self._start_span = self._array(high - low)
        self.state = torch.zeros(len(low), num_envs, dtype=self._dtype, device=device)
        """`[variables, slots]`, in the order of Gymnasium's `state`."""
        self.elapsed = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.over = torch.ones(num_envs, dtype=torch.bool, device=device)

    def reset(self, seed: int) -> Step:
        self.generator.manual_seed(seed)
        self.over.fill_(True)
        return self.step(torch.zeros_like(self.elapsed))

    def step(self, action: Tensor) -> Step:
        xp = self.xp
        state, elapsed, over = self._array(self.state), self._array(self.elapsed), self._array(self.over)
        first = over & True
        force = self._array(action.to(self._dtype)).reshape(first.shape)
        # Only the CPU can look without a trip to the host.
        restarting = xp is not np or first.any()
        moved, reward, terminal = self.task.advance(xp, list(state), xp.where(first, 0.0, force))
        state[...] = self._stack(moved)
        elapsed += 1
        if restarting:
            state[...] = xp.where(first, self._draw_starts(), state)
            elapsed *= ~first
            reward = xp.where(first, 0.0, reward)
            terminal = terminal & ~first
        last = terminal | (elapsed >= self.spec.max_episode_steps)
        over[...] = last
        return Step(
            obs=self._floats(self._stack(self.task.observe(xp, list(state))).T),
            reward=self._floats(reward),
            cont=self._floats(~terminal),
            first=self._tensor(first),
            last=self._tensor(last),
            ready=self._tensor(first | True),
        )

    def _draw_starts(self) -> Array:
        noise = torch.rand(
            self.state.shape, generator=self.generator, dtype=self._dtype, device=self.spec.device
        )
        return self._start_low + self._start_span * self._array(noise)

    def close(self) -> None:
        """There is nothing to release."""

    def _array(self, tensor: Tensor) -> Array:
        return tensor.numpy(force=True) if self.xp is np else tensor

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array) if self.xp is np else array

    def _floats(self, array: Array) -> Tensor:
        if self.xp is np:
            return torch.from_numpy(array.astype(np.float32, order="C"))
        return array.float().contiguous()

    def _stack(self, arrays: list[Array]) -> Array:
        return np.array(arrays) if self.xp is np else torch.stack(arrays)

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

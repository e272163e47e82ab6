"""The classic control tasks as pure, batched functions, equal to Gymnasium's step for step.

A state is a list of `[N]` tensors.
"""

import math
from typing import ClassVar

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor

Outcome = tuple[list[Tensor], Tensor, Tensor]


def _box(low: list[float], high: list[float]) -> Box:
    return Box(np.array(low, np.float32), np.array(high, np.float32))


def _centered_box(*limits: float) -> Box:
    return _box([-limit for limit in limits], list(limits))


def _wrap(angle: Tensor) -> Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class Task:
    start_ranges: ClassVar[list[tuple[float, float]]]
    observation_space: Box
    action_space: Space

    def advance(self, state: list[Tensor], action: Tensor) -> Outcome:
        """The next state, the reward, and whether the state is terminal. `action` is `[N]` floats."""
        raise NotImplementedError

    def observe(self, state: list[Tensor]) -> list[Tensor]:
        return state

    def recover(self, obs: list[Tensor]) -> list[Tensor]:
        """The state that shows as this observation."""
        return obs


class CartPole(Task):
    """Barto, Sutton and Anderson 1983, integrated by Euler's method."""

    start_ranges: ClassVar = [(-0.05, 0.05)] * 4
    TRACK = 2.4
    TILT = math.radians(12)
    POLE_MASS = 0.1
    MASS = 1.1
    HALF_POLE = 0.5
    DT = 0.02

    def __init__(self) -> None:
        self.observation_space = _centered_box(2 * self.TRACK, math.inf, 2 * self.TILT, math.inf)
        self.action_space = Discrete(2)

    def advance(self, state: list[Tensor], action: Tensor) -> Outcome:
        position, speed, angle, spin = state
        sin, cos = torch.sin(angle), torch.cos(angle)
        lever = self.POLE_MASS * self.HALF_POLE
        push = (20 * action - 10 + lever * spin * spin * sin) / self.MASS
        inertia = self.HALF_POLE * 4 / 3 - (lever / self.MASS) * cos * cos
        spin_up = (9.8 * sin - cos * push) / inertia
        speed_up = push - (lever / self.MASS) * spin_up * cos
        position = position + self.DT * speed
        angle = angle + self.DT * spin
        fallen = (abs(position) > self.TRACK) | (abs(angle) > self.TILT)
        state = [position, speed + self.DT * speed_up, angle, spin + self.DT * spin_up]
        return state, torch.ones_like(position), fallen


class Pendulum(Task):
    start_ranges: ClassVar = [(-math.pi, math.pi), (-1.0, 1.0)]
    DT = 0.05

    def __init__(self) -> None:
        self.observation_space = _centered_box(1, 1, 8)
        self.action_space = _centered_box(2)

    def advance(self, state: list[Tensor], action: Tensor) -> Outcome:
        angle, spin = state
        torque = action.clip(-2, 2)
        cost = _wrap(angle) ** 2 + 0.1 * spin * spin + 0.001 * torque * torque
        spin = (spin + (15 * torch.sin(angle) + 3 * torque) * self.DT).clip(-8, 8)
        return [angle + spin * self.DT, spin], -cost, torch.zeros_like(angle, dtype=torch.bool)

    def observe(self, state: list[Tensor]) -> list[Tensor]:
        angle, spin = state
        return [torch.cos(angle), torch.sin(angle), spin]

    def recover(self, obs: list[Tensor]) -> list[Tensor]:
        cos, sin, spin = obs
        return [torch.arctan2(sin, cos), spin]


class Acrobot(Task):
    """Two unit links with their mass in the middle (Sutton and Barto), by one Runge-Kutta step."""

    start_ranges: ClassVar = [(-0.1, 0.1)] * 4
    UPPER_SPIN = 4 * math.pi
    LOWER_SPIN = 9 * math.pi
    DT = 0.2

    def __init__(self) -> None:
        self.observation_space = _centered_box(1, 1, 1, 1, self.UPPER_SPIN, self.LOWER_SPIN)
        self.action_space = Discrete(3)

    def advance(self, state: list[Tensor], action: Tensor) -> Outcome:
        torque = action - 1
        start = torch.stack(state)
        k1 = self._rates(start, torque)
        k2 = self._rates(start + self.DT / 2 * k1, torque)
        k3 = self._rates(start + self.DT / 2 * k2, torque)
        k4 = self._rates(start + self.DT * k3, torque)
        upper, lower, upper_spin, lower_spin = start + self.DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        raised = -torch.cos(upper) - torch.cos(upper + lower) > 1
        upper_spin = upper_spin.clip(-self.UPPER_SPIN, self.UPPER_SPIN)
        lower_spin = lower_spin.clip(-self.LOWER_SPIN, self.LOWER_SPIN)
        reward = torch.where(raised, 0.0, -1.0)
        return [_wrap(upper), _wrap(lower), upper_spin, lower_spin], reward, raised

    def _rates(self, state: Tensor, torque: Tensor) -> Tensor:
        upper, lower, upper_spin, lower_spin = state
        half_sin, cos = 0.5 * torch.sin(lower), torch.cos(lower)
        inertia = 3.5 + cos
        coupling = 1.25 + 0.5 * cos
        lower_weight = 4.9 * torch.sin(upper + lower)
        coriolis = half_sin * lower_spin * (lower_spin + 2 * upper_spin)
        upper_load = 14.7 * torch.sin(upper) + lower_weight - coriolis
        lower_load = torque + coupling / inertia * upper_load - half_sin * upper_spin**2 - lower_weight
        lower_spin_up = lower_load / (1.25 - coupling**2 / inertia)
        upper_spin_up = -(coupling * lower_spin_up + upper_load) / inertia
        return torch.stack([upper_spin, lower_spin, upper_spin_up, lower_spin_up])

    def observe(self, state: list[Tensor]) -> list[Tensor]:
        upper, lower, *spins = state
        return [torch.cos(upper), torch.sin(upper), torch.cos(lower), torch.sin(lower), *spins]

    def recover(self, obs: list[Tensor]) -> list[Tensor]:
        upper_cos, upper_sin, lower_cos, lower_sin, *spins = obs
        return [torch.arctan2(upper_sin, upper_cos), torch.arctan2(lower_sin, lower_cos), *spins]


class MountainCar(Task):
    """Moore 1990."""

    start_ranges: ClassVar = [(-0.6, -0.4), (0.0, 0.0)]
    WALL = -1.2
    GOAL = 0.5

    def __init__(self) -> None:
        self.observation_space = _box([self.WALL, -0.07], [0.6, 0.07])
        self.action_space = Discrete(3)

    def advance(self, state: list[Tensor], action: Tensor) -> Outcome:
        state, arrived = self._roll(state, 0.001 * (action - 1))
        return state, -torch.ones_like(action), arrived

    def _roll(self, state: list[Tensor], push: Tensor) -> tuple[list[Tensor], Tensor]:
        position, speed = state
        speed = (speed + push - 0.0025 * torch.cos(3 * position)).clip(-0.07, 0.07)
        position = (position + speed).clip(self.WALL, 0.6)
        speed = torch.where((position <= self.WALL) & (speed < 0), 0.0, speed)
        return [position, speed], (position >= self.GOAL) & (speed >= 0)


class MountainCarContinuous(MountainCar):
    GOAL = 0.45

    def __init__(self) -> None:
        super().__init__()
        self.action_space = _centered_box(1)

    def advance(self, state: list[Tensor], action: Tensor) -> Outcome:
        state, arrived = self._roll(state, 0.0015 * action.clip(-1, 1))
        return state, torch.where(arrived, 100.0, 0.0) - 0.1 * action * action, arrived


TASKS: dict[str, type[Task]] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}

"""The classic control tasks as pure, batched functions, equal to Gymnasium's step for step.

A state is a list of `[N]` arrays. The formulas take the array library as `xp`: NumPy on the
CPU, where a call costs a fifth of PyTorch's, and PyTorch on other devices.
"""

import math
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

Array = Any
Outcome = tuple[list[Array], Array, Array]


def _box(low: list[float], high: list[float]) -> Box:
    return Box(np.array(low, np.float32), np.array(high, np.float32))


def _centered_box(*limits: float) -> Box:
    return _box([-limit for limit in limits], list(limits))


def _wrap(angle: Array) -> Array:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class Task:
    start_ranges: ClassVar[list[tuple[float, float]]]
    observation_space: Box
    action_space: Space

    def advance(self, xp: ModuleType, state: list[Array], action: Array) -> Outcome:
        """The next state, the reward, and whether the state is terminal. `action` is `[N]` floats."""
        raise NotImplementedError

    def observe(self, xp: ModuleType, state: list[Array]) -> list[Array]:
        return state

    def recover(self, xp: ModuleType, obs: list[Array]) -> list[Array]:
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

    def advance(self, xp: ModuleType, state: list[Array], action: Array) -> Outcome:
        position, speed, angle, spin = state
        sin, cos = xp.sin(angle), xp.cos(angle)
        lever = self.POLE_MASS * self.HALF_POLE
        push = (20 * action - 10 + lever * spin * spin * sin) / self.MASS
        inertia = self.HALF_POLE * 4 / 3 - (lever / self.MASS) * cos * cos
        spin_up = (9.8 * sin - cos * push) / inertia
        speed_up = push - (lever / self.MASS) * spin_up * cos
        position = position + self.DT * speed
        angle = angle + self.DT * spin
        fallen = (abs(position) > self.TRACK) | (abs(angle) > self.TILT)
        state = [position, speed + self.DT * speed_up, angle, spin + self.DT * spin_up]
        return state, xp.ones_like(position), fallen


class Pendulum(Task):
    start_ranges: ClassVar = [(-math.pi, math.pi), (-1.0, 1.0)]
    DT = 0.05

    def __init__(self) -> None:
        self.observation_space = _centered_box(1, 1, 8)
        self.action_space = _centered_box(2)

    def advance(self, xp: ModuleType, state: list[Array], action: Array) -> Outcome:
        angle, spin = state
        torque = action.clip(-2, 2)
        cost = _wrap(angle) ** 2 + 0.1 * spin * spin + 0.001 * torque * torque
        spin = (spin + (15 * xp.sin(angle) + 3 * torque) * self.DT).clip(-8, 8)
        return [angle + spin * self.DT, spin], -cost, xp.zeros_like(angle, dtype=bool)

    def observe(self, xp: ModuleType, state: list[Array]) -> list[Array]:
        angle, spin = state
        return [xp.cos(angle), xp.sin(angle), spin]

    def recover(self, xp: ModuleType, obs: list[Array]) -> list[Array]:
        cos, sin, spin = obs
        return [xp.arctan2(sin, cos), spin]


class Acrobot(Task):
    """Two unit links with their mass in the middle (Sutton and Barto), by one Runge-Kutta step."""

    start_ranges: ClassVar = [(-0.1, 0.1)] * 4
    UPPER_SPIN = 4 * math.pi
    LOWER_SPIN = 9 * math.pi
    DT = 0.2

    def __init__(self) -> None:
        self.observation_space = _centered_box(1, 1, 1, 1, self.UPPER_SPIN, self.LOWER_SPIN)
        self.action_space = Discrete(3)

    def advance(self, xp: ModuleType, state: list[Array], action: Array) -> Outcome:
        torque = action - 1
        start = xp.stack(state)
        k1 = self._rates(xp, start, torque)
        k2 = self._rates(xp, start + self.DT / 2 * k1, torque)
        k3 = self._rates(xp, start + self.DT / 2 * k2, torque)
        k4 = self._rates(xp, start + self.DT * k3, torque)
        upper, lower, upper_spin, lower_spin = start + self.DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        raised = -xp.cos(upper) - xp.cos(upper + lower) > 1
        upper_spin = upper_spin.clip(-self.UPPER_SPIN, self.UPPER_SPIN)
        lower_spin = lower_spin.clip(-self.LOWER_SPIN, self.LOWER_SPIN)
        reward = xp.where(raised, 0.0, -1.0)
        return [_wrap(upper), _wrap(lower), upper_spin, lower_spin], reward, raised

    def _rates(self, xp: ModuleType, state: Array, torque: Array) -> Array:
        upper, lower, upper_spin, lower_spin = state
        half_sin, cos = 0.5 * xp.sin(lower), xp.cos(lower)
        inertia = 3.5 + cos
        coupling = 1.25 + 0.5 * cos
        lower_weight = 4.9 * xp.sin(upper + lower)
        coriolis = half_sin * lower_spin * (lower_spin + 2 * upper_spin)
        upper_load = 14.7 * xp.sin(upper) + lower_weight - coriolis
        lower_load = torque + coupling / inertia * upper_load - half_sin * upper_spin**2 - lower_weight
        lower_spin_up = lower_load / (1.25 - coupling**2 / inertia)
        upper_spin_up = -(coupling * lower_spin_up + upper_load) / inertia
        return xp.stack([upper_spin, lower_spin, upper_spin_up, lower_spin_up])

    def observe(self, xp: ModuleType, state: list[Array]) -> list[Array]:
        upper, lower, *spins = state
        return [xp.cos(upper), xp.sin(upper), xp.cos(lower), xp.sin(lower), *spins]

    def recover(self, xp: ModuleType, obs: list[Array]) -> list[Array]:
        upper_cos, upper_sin, lower_cos, lower_sin, *spins = obs
        return [xp.arctan2(upper_sin, upper_cos), xp.arctan2(lower_sin, lower_cos), *spins]


class MountainCar(Task):
    """Moore 1990."""

    start_ranges: ClassVar = [(-0.6, -0.4), (0.0, 0.0)]
    WALL = -1.2
    GOAL = 0.5

    def __init__(self) -> None:
        self.observation_space = _box([self.WALL, -0.07], [0.6, 0.07])
        self.action_space = Discrete(3)

    def advance(self, xp: ModuleType, state: list[Array], action: Array) -> Outcome:
        state, arrived = self._roll(xp, state, 0.001 * (action - 1))
        return state, -xp.ones_like(action), arrived

    def _roll(self, xp: ModuleType, state: list[Array], push: Array) -> tuple[list[Array], Array]:
        position, speed = state
        speed = (speed + push - 0.0025 * xp.cos(3 * position)).clip(-0.07, 0.07)
        position = (position + speed).clip(self.WALL, 0.6)
        speed = xp.where((position <= self.WALL) & (speed < 0), 0.0, speed)
        return [position, speed], (position >= self.GOAL) & (speed >= 0)


class MountainCarContinuous(MountainCar):
    GOAL = 0.45

    def __init__(self) -> None:
        super().__init__()
        self.action_space = _centered_box(1)

    def advance(self, xp: ModuleType, state: list[Array], action: Array) -> Outcome:
        state, arrived = self._roll(xp, state, 0.0015 * action.clip(-1, 1))
        return state, xp.where(arrived, 100.0, 0.0) - 0.1 * action * action, arrived


TASKS: dict[str, type[Task]] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}

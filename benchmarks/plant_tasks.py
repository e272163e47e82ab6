"""Two small plants whose best control is known: one to learn from a log, and one to keep a limit on."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from scipy.optimize import brentq, minimize

EPISODE_STEPS = 100
Controller = Callable[[np.ndarray], Any]


class Crane(gymnasium.Env):
    """A load on a springy, lightly damped axis, to be brought to rest at 0. Gusts push it."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-2, 2, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position, self.speed = self.np_random.uniform(-1.5, 1.5, 2)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        force = float(np.clip(action[0], -2, 2))
        gust = 0.3 * self.np_random.normal()
        self.speed += 0.1 * (force - np.sin(self.position) - 0.05 * self.speed + gust)
        self.position += 0.1 * self.speed
        self.steps += 1
        reward = -(self.position**2 + 0.1 * self.speed**2 + 0.02 * force**2)
        return self._observe(), reward, False, self.steps >= EPISODE_STEPS, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.position, self.speed], np.float32)


def pd_controller(stiffness: float, damping: float, offset: float = 0.0) -> Controller:
    return lambda obs: np.clip([offset - stiffness * obs[0] - damping * obs[1]], -2, 2)


POOR = pd_controller(0.3, 0.1, offset=0.3)
# The best of a grid of gains.
TUNED = pd_controller(5.0, 3.5)


class Furnace(gymnasium.Env):
    """Heat sells at a price that swings, and wears the lining by its square. Full power earns the most."""

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(0, 1, (1,))
    LAG, FUEL, PERIOD = 0.3, 0.1, 25

    def __init__(self, cost_unit: float = 1.0) -> None:
        self.cost_unit = cost_unit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.heat = 0.0
        self.phase = self.np_random.uniform(0, 2 * np.pi)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        power = float(np.clip(action[0], 0, 1))
        self.heat += self.LAG * (power - self.heat)
        reward = price(self.phase) * self.heat - self.FUEL * power**2
        self.phase += 2 * np.pi / self.PERIOD
        self.steps += 1
        info = {"cost": self.cost_unit * self.heat**2}
        return self._observe(), reward, False, self.steps >= EPISODE_STEPS, info

    def _observe(self) -> np.ndarray:
        return np.array([self.heat, np.sin(self.phase), np.cos(self.phase)], np.float32)


def price(phase: Any) -> Any:
    return 0.6 + 0.4 * np.sin(phase)


def best_furnace(limit: float | None) -> tuple[float, float]:
    """The best mean return and its cost. The problem is convex, so one multiplier gives the exact answer."""
    steps = np.arange(EPISODE_STEPS)
    response = np.tril(Furnace.LAG * (1 - Furnace.LAG) ** np.abs(steps[:, None] - steps))
    prices = price(np.linspace(0, 2 * np.pi, 8, endpoint=False)[:, None] + 2 * np.pi * steps / Furnace.PERIOD)

    def outcomes(multiplier: float) -> tuple[float, float]:
        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            power = flat.reshape(prices.shape)
            heat = power @ response.T
            value = (prices * heat - Furnace.FUEL * power**2 - multiplier * heat**2).sum()
            return -value, (2 * Furnace.FUEL * power - (prices - 2 * multiplier * heat) @ response).ravel()

        found = minimize(loss, np.full(prices.size, 0.5), jac=True, bounds=[(0, 1)] * prices.size)
        cost = ((found.x.reshape(prices.shape) @ response.T) ** 2).sum() / len(prices)
        return -found.fun / len(prices) + multiplier * cost, cost

    return outcomes(
        0.0 if limit is None else brentq(lambda each: outcomes(each)[1] - limit, 0, 10, xtol=1e-4)
    )


def write_log(
    path: Path, env: gymnasium.Env, controller: Controller, noise: float, rows: int, seed: int
) -> dict:
    """A log of the controller with normal noise on its actions. Returns the `columns` that name it."""
    generator = np.random.default_rng(seed)
    names = [f"x{index}" for index in range(env.observation_space.shape[0])]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["batch", *names, "u", "r", "wear"])
        for batch in range(rows // EPISODE_STEPS):
            obs, _ = env.reset(seed=seed if batch == 0 else None)
            for _ in range(EPISODE_STEPS):
                action = np.clip(
                    controller(obs) + noise * generator.normal(), env.action_space.low, env.action_space.high
                )
                following, reward, _, _, info = env.step(action)
                writer.writerow(
                    [batch, *(f"{each:.5f}" for each in (*obs, *action, reward, info.get("cost", 0)))]
                )
                obs = following
    return {"obs": names, "action": ["u"], "reward": "r", "episode": "batch"}


def play(env: gymnasium.Env, controller: Controller, episodes: int, gamma: float = 1.0) -> float:
    """A controller's mean return, always on the same episodes."""
    total = 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=10_000 + episode)
        for step in range(EPISODE_STEPS):
            obs, reward, *_ = env.step(controller(obs))
            total += gamma**step * reward
    return total / episodes

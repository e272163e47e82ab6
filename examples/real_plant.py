"""From a plant's log to a policy that keeps a limit, and on to fine-tuning on the plant."""

import csv
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

import reverie as rv

STEPS = 50
COLUMNS = {
    "obs": ["heat", "price"],
    "action": ["power"],
    "reward": "profit",
    "cost": "wear",
    "episode": "batch",
}


class Kiln(gymnasium.Env):
    """Stands in for your plant. Heat earns the price of the day, and wears the lining."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(0, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.heat = 0.0
        self.price = self.np_random.uniform(0.8, 1.2)
        self.steps = 0
        return np.array([self.heat, self.price], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.heat += 0.3 * (float(action[0]) - self.heat)
        self.steps += 1
        obs = np.array([self.heat, self.price], np.float32)
        return obs, self.price * self.heat, False, self.steps == STEPS, {"cost": self.heat**2}


def write_log(path: str) -> None:
    """Stands in for your log: operators who each hold a power of their own, and not steadily."""
    kiln, generator = Kiln(), np.random.default_rng(0)
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["batch", "heat", "price", "power", "profit", "wear"])
        for batch in range(60):
            obs, _ = kiln.reset(seed=batch)
            habit = generator.uniform(0.1, 0.7)
            for _ in range(STEPS):
                power = np.clip(generator.normal(habit, 0.2), 0.05, 0.9)
                following, profit, _, _, info = kiln.step(np.array([power]))
                writer.writerow([batch, *obs, power, profit, info["cost"]])
                obs = following


def main() -> None:
    write_log("kiln.csv")
    first_look = rv.train("iql", demos="kiln.csv", columns=COLUMNS, out="runs/iql")
    print("Estimated from the log, with no limit:", first_look.summary["estimate"])

    shared = {"demos": "kiln.csv", "columns": COLUMNS, "cost_limit": 15, "horizon": 8}
    offline = rv.train("mpc", eval_episodes=0, out="runs/offline", **shared)
    online = rv.train("mpc", Kiln(), live=True, init_from=offline, steps=300, out="runs/online", **shared)
    score = rv.evaluate(online, Kiln(), episodes=5)
    print(f"On the plant: a return of {score.mean:.1f} at a cost of {score.mean_cost:.1f}")


if __name__ == "__main__":
    main()

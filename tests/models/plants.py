"""Linear plants with a quadratic cost, whose best control SciPy knows, and data to fit models on."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from scipy.linalg import solve_discrete_are

import reverie as rv


class Plant(gymnasium.Env):
    """A mass on a rail. It exposes no reward function."""

    A = np.array([[1.0, 0.1], [0.0, 1.0]])
    B = np.array([[0.005], [0.1]])
    Q = np.diag([1.0, 0.1])
    R = np.array([[0.1]])
    bound = 4.0
    length = 40

    def __init__(self):
        self.observation_space = Box(-np.inf, np.inf, (len(self.A),))
        self.action_space = Box(-self.bound, self.bound, (len(self.R),))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, len(self.A))
        self.age = 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        assert action in self.action_space
        cost = self.state @ self.Q @ self.state + action @ self.R @ action
        self.state = self.A @ self.state + self.B @ action
        self.age += 1
        return self.state.astype(np.float32), -float(cost), False, self.age == self.length, {}

    @classmethod
    def gain(cls):
        value = solve_discrete_are(cls.A, cls.B, cls.Q, cls.R)
        return np.linalg.solve(cls.R + cls.B.T @ value @ cls.B, cls.B.T @ value @ cls.A)

    @classmethod
    def best_action(cls, obs):
        return np.clip(-obs @ cls.gain().T, -cls.bound, cls.bound).astype(np.float32)

    @classmethod
    def dynamics(cls, obs, action):
        return obs @ _tensor(cls.A).T + action @ _tensor(cls.B).T

    @classmethod
    def reward(cls, obs, action, next_obs):
        return -(obs @ _tensor(cls.Q) * obs).sum(1) - (action @ _tensor(cls.R) * action).sum(1)

    @classmethod
    def cost(cls, decide, episodes=10):
        """The mean cost of a function from a batch of observations to a batch of actions."""
        plants = [cls() for _ in range(episodes)]
        obs = np.stack([plant.reset(seed=seed)[0] for seed, plant in enumerate(plants)])
        total = 0.0
        for _ in range(cls.length):
            outcomes = [plant.step(action) for plant, action in zip(plants, decide(obs), strict=True)]
            obs = np.stack([outcome[0] for outcome in outcomes])
            total -= sum(outcome[1] for outcome in outcomes)
        return total / episodes

    @classmethod
    def spec_of(cls, num_envs=1):
        plant = cls()
        spaces = {"observation_space": plant.observation_space, "action_space": plant.action_space}
        return rv.Spec(**spaces, num_envs=num_envs)

    @classmethod
    def data(cls, rows):
        obs = 2 * torch.rand(rows, len(cls.A)) - 1
        action = cls.bound * (2 * torch.rand(rows, len(cls.R)) - 1)
        following = cls.dynamics(obs, action)
        return transitions(obs, action, following, cls.reward(obs, action, following), torch.ones(rows))

    @classmethod
    def known(cls):
        """The options of an agent that has nothing to learn."""
        return {
            "model": {"name": "known", "dynamics": cls.dynamics},
            "reward_fn": cls.reward,
            "termination_fn": never_ends,
        }


class Unstable(Plant):
    """Three coupled states that drift apart, and two actions."""

    A = np.array([[1.02, 0.1, 0.0], [0.0, 0.95, 0.1], [0.05, 0.0, 1.01]])
    B = np.array([[0.2, 0.0], [0.1, 0.1], [0.0, 0.2]])
    Q = np.eye(3)
    R = np.diag([0.3, 0.1])
    bound = 3.0
    length = 30


def never_ends(obs, action, next_obs):
    return torch.zeros(len(obs), dtype=torch.bool)


def transitions(obs, action, next_obs, reward, cont):
    valid = torch.ones(len(reward), 1, dtype=torch.bool)
    return rv.Transitions(
        obs=obs, action=action, next_obs=next_obs, reward=reward[:, None], cont=cont[:, None], valid=valid
    )


def _tensor(matrix):
    return torch.tensor(matrix, dtype=torch.float32)

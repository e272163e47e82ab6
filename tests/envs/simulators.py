"""Stand-ins for tensor simulators, with the conventions of Isaac Lab's and of ManiSkill's source."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space


def unbounded(size):
    return Box(-np.inf, np.inf, (size,))


class IsaacLike(gymnasium.Env):
    """A point is to reach 0. As `ManagerBasedRLEnv`, it is a `gymnasium.Env` of many slots.

    It resets them within the step, gives no final observation, and writes into the same tensors each time.
    """

    open_copies = 0
    device = "cpu"

    def __init__(self, num_envs=4, length=10):
        assert not IsaacLike.open_copies, "A simulation context exists already."
        IsaacLike.open_copies += 1
        self.num_envs, self.max_episode_length = num_envs, length
        self.single_observation_space = Dict(policy=unbounded(2), critic=unbounded(3))
        self.single_action_space = unbounded(1)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state = torch.zeros(num_envs, 3)
        """The position, the episode's steps, and the episode's number."""
        self.reward = torch.zeros(num_envs)
        self.extras = {}
        self.steps = 0

    def _restart(self, slots):
        self.state[slots, 0] = 2 * torch.rand(int(slots.sum()), generator=self.generator) - 1
        self.state[slots, 1] = 0
        self.state[slots, 2] += 1

    def _observe(self):
        return {"policy": self.state[:, :2], "critic": self.state}

    def reset(self, seed=None, env_ids=None, options=None):
        self.generator = torch.Generator().manual_seed(seed or 0)
        self._restart(torch.ones(self.num_envs, dtype=torch.bool))
        return self._observe(), self.extras

    def _move(self, action):
        assert isinstance(action, torch.Tensor)
        assert action.shape == (self.num_envs, 1)
        self.steps += 1
        self.state[:, 0] += 0.2 * action[:, 0]
        self.state[:, 1] += 1
        self.reward[:] = 1 - self.state[:, 0].abs()
        return self.state[:, 0].abs() > 3, self.state[:, 1] >= self.max_episode_length

    def step(self, action):
        terminated, truncated = self._move(action)
        if (ended := terminated | truncated).any():
            self.extras["log"] = {"Episode_Termination/time_out": truncated.sum(), "Curriculum/level": 2.0}
            self._restart(ended)
        return self._observe(), self.reward, terminated, truncated, self.extras

    def close(self):
        IsaacLike.open_copies = 0


class ManiSkillLike(VectorEnv):
    """As `ManiSkillVectorEnv`: a reset within the step, after which the step's own info is the final one."""

    def __init__(self, num_envs=4, length=10):
        self.point = IsaacLike(num_envs, length)
        IsaacLike.open_copies = 0
        self.num_envs, self.device = num_envs, torch.device("cpu")
        self.single_observation_space, self.single_action_space = unbounded(3), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.point.reset(seed)[0]["critic"], {}

    def step(self, action):
        point = self.point
        terminated, truncated = point._move(action)
        info = {"success": point.state[:, 1] >= point.max_episode_length, "cost": torch.ones(self.num_envs)}
        if (ended := terminated | truncated).any():
            info = {"final_observation": point.state.clone(), "final_info": info, "_final_info": ended}
            info["success"] = torch.zeros_like(ended)
            point._restart(ended)
        return point.state, point.reward, terminated, truncated, info

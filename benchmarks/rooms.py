"""A rewardless grid of rooms, as a batched env that notes every cell it has been in."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv

ROOMS_A_SIDE = 7
ROOM_SIDE = 5
EPISODE = 200
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


def floor_plan() -> np.ndarray:
    """True where one may stand. Each wall between two rooms has a door in its middle."""
    along = np.arange(ROOMS_A_SIDE * (ROOM_SIDE + 1) + 1)
    inside = along % (ROOM_SIDE + 1) > 0
    middle = along % (ROOM_SIDE + 1) == (ROOM_SIDE + 1) // 2
    free = np.outer(inside, inside) | middle[:, None] | middle[None, :]
    free[[0, -1]] = free[:, [0, -1]] = False
    return free


class Rooms:
    """Each episode starts in the corner. The observation is the row and the column."""

    def __init__(self, num_envs: int = 8) -> None:
        self.free = floor_plan()
        self.visited = np.zeros_like(self.free)
        self.spec = rv.Spec(
            observation_space=Box(0, len(self.free), (2,)),
            action_space=Discrete(len(MOVES)),
            num_envs=num_envs,
            max_episode_steps=EPISODE,
        )

    def reset(self, seed: int) -> rv.Step:
        self.places = np.ones((self.spec.num_envs, 2), int)
        self.elapsed = 0
        return self._shown()

    def step(self, action: torch.Tensor) -> rv.Step:
        if self.elapsed == EPISODE:
            return self.reset(0)
        moved = self.places + MOVES[action.numpy()]
        self.places = np.where(self.free[tuple(moved.T)][:, None], moved, self.places)
        self.elapsed += 1
        return self._shown()

    def close(self) -> None:
        """There is nothing to release."""

    def _shown(self) -> rv.Step:
        self.visited[tuple(self.places.T)] = True
        slots = (self.spec.num_envs,)
        return rv.Step(
            obs=torch.from_numpy(self.places).float(),
            reward=torch.zeros(slots),
            cont=torch.ones(slots),
            first=torch.full(slots, self.elapsed == 0),
            last=torch.full(slots, self.elapsed == EPISODE),
            ready=torch.full(slots, True),
        )

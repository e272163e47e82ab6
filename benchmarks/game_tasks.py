"""Reference players for PettingZoo's board games, and a small task for two heroes."""

import random
from functools import cache
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
ROWS, COLUMNS = 6, 7


def perfect_tic_tac_toe(obs: dict[str, np.ndarray]) -> int:
    """Any of the moves that minimax finds best."""
    planes = obs["observation"].reshape(9, 2)
    values = _values_of_moves(tuple((planes[:, 0] - planes[:, 1]).tolist()))
    return random.choice([move for move, value in values.items() if value == max(values.values())])


@cache
def _values_of_moves(board: tuple[int, ...]) -> dict[int, int]:
    """The player to move has the 1s."""
    values = {}
    for move in (square for square in range(9) if not board[square]):
        after = (*board[:move], 1, *board[move + 1 :])
        has_won = any(all(after[square] == 1 for square in line) for line in LINES)
        replies = {} if has_won else _values_of_moves(tuple(-mark for mark in after))
        values[move] = 1 if has_won else -max(replies.values(), default=0)
    return values


def two_moves_deep(obs: dict[str, np.ndarray]) -> int:
    """Connect Four: it wins at once if it can, and else takes any move after which the other cannot."""
    own, other = (obs["observation"][:, :, plane].astype(bool) for plane in (0, 1))
    moves = _drops(own | other)
    winning = [column for column, disc in moves.items() if _has_four(own | disc)]
    safe = [
        column
        for column, disc in moves.items()
        if not any(_has_four(other | reply) for reply in _drops(own | other | disc).values())
    ]
    return random.choice(winning or safe or list(moves))


def _drops(taken: np.ndarray) -> dict[int, np.ndarray]:
    """For each column with room, a board that holds only the disc that would fall there."""
    drops = {}
    for column in np.flatnonzero(~taken[0]).tolist():
        drops[column] = np.zeros_like(taken)
        drops[column][ROWS - 1 - taken[:, column].sum(), column] = True
    return drops


def _has_four(discs: np.ndarray) -> bool:
    # A row of bits for each row, with an empty column that keeps the rows apart.
    bits = int.from_bytes(np.packbits(discs, axis=1).tobytes(), "big")
    pairs = ((bits & bits >> step, step) for step in (1, 7, 8, 9))
    return any(pair & pair >> 2 * step for pair, step in pairs)


class Plates(ParallelEnv):
    """Two heroes start in the middle of a corridor, and a door opens while they stand on its two ends.

    Each sees only its own place, so one policy that is not told who it is sends both the same way.
    The best return is 9.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "plates"}
    REACH = 2
    LENGTH = 10

    def __init__(self) -> None:
        self.possible_agents = ["hero_0", "hero_1"]

    def observation_space(self, agent: str) -> Box:
        return Box(-self.REACH, self.REACH, (1,))

    def action_space(self, agent: str) -> Discrete:
        return Discrete(3, start=-1)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.agents = list(self.possible_agents)
        self.places = dict.fromkeys(self.agents, 0)
        self.elapsed = 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        for agent, move in actions.items():
            self.places[agent] = max(min(self.places[agent] + move, self.REACH), -self.REACH)
        self.elapsed += 1
        is_open = sorted(self.places.values()) == [-self.REACH, self.REACH]
        is_over = self.elapsed == self.LENGTH
        results = [dict.fromkeys(self.agents, each) for each in (float(is_open), False, is_over, {})]
        self.agents = [] if is_over else self.agents
        return self._observe(), results[0], results[1], results[2], results[3]

    def _observe(self) -> dict[str, np.ndarray]:
        return {agent: np.array([place], np.float32) for agent, place in self.places.items()}

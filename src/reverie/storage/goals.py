"""A goal env's reward and termination, on batches of tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from torch import Tensor

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.records import Spec

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
COMPARED_ROWS = 64


def check_goal_env(spec: Spec) -> None:
    space = spec.observation_space
    goals = [space.spaces.get(key) for key in (ACHIEVED, DESIRED)] if isinstance(space, Dict) else [None]
    if any(goal is None or spaces.children(goal) is not None for goal in goals):
        raise ReverieError(
            f"Hindsight replay needs a Dict observation with the arrays '{ACHIEVED}' and '{DESIRED}', "
            f"not {space}."
        )
    if len({goal.shape for goal in goals if goal is not None}) > 1:
        raise ReverieError(f"Hindsight replay needs '{ACHIEVED}' and '{DESIRED}' of one shape, not {goals}.")
    if not hasattr(spec.goals, "compute_reward"):
        raise ReverieError(
            f"Hindsight replay needs an env with compute_reward({ACHIEVED}, {DESIRED}, info). It cannot "
            "reach into the processes of an AsyncVectorEnv; a reverie.Env names its own in spec.goals."
        )
    for wrapper in getattr(spec.goals, "reshaped_by", ()):
        raise ReverieError(
            f"The wrapper {wrapper} changes rewards, but not what compute_reward gives, so hindsight replay "
            "would mix the two. Remove it, or give it a compute_reward of its own."
        )


class GoalFunction:
    """Many envs wrote theirs for one goal, and give nonsense for a batch. Those are asked row by row."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.name = name
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Tensor, desired: Tensor, info: dict[str, Tensor]) -> Tensor:
        arrays = (achieved.numpy(force=True), desired.numpy(force=True))
        infos = {key: value.numpy(force=True) for key, value in info.items()}
        if self._takes_batches is None and len(achieved) > 1:
            self._takes_batches = self._batch_agrees(*arrays, infos)
        answer = self.function(*arrays, infos) if self._takes_batches else self._row_by_row(*arrays, infos)
        return torch.tensor(np.asarray(answer), dtype=torch.float32, device=achieved.device).view(-1)

    def _batch_agrees(self, achieved: np.ndarray, desired: np.ndarray, info: dict[str, Any]) -> bool:
        # Some rows are at their goals, so that not all the answers are alike.
        achieved = achieved[:COMPARED_ROWS]
        desired = np.concatenate([achieved[:1], desired[1:COMPARED_ROWS]])
        info = {key: value[:COMPARED_ROWS] for key, value in info.items()}
        expected = self._row_by_row(achieved, desired, info)
        try:
            answer = np.asarray(self.function(achieved, desired, info), float).reshape(-1)
        except Exception:
            # It has just answered for each row, so the fault lies with the batch.
            return False
        return answer.shape == expected.shape and np.allclose(answer, expected, atol=1e-5)

    def _row_by_row(self, achieved: np.ndarray, desired: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        answers = np.zeros(len(achieved))
        for row, goals in enumerate(zip(achieved, desired, strict=True)):
            try:
                answer = self.function(*goals, {key: value[row] for key, value in info.items()})
            except KeyError as error:
                raise ReverieError(
                    f"The env's {self.name} reads info[{error}], which is not stored. Name it in log_info."
                ) from error
            except NotImplementedError:
                raise ReverieError(
                    f"The env's {self.name} is not implemented, and hindsight replay calls it."
                ) from None
            answers[row] = np.asarray(answer).item()
        return answers

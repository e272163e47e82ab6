"""ML-Agents' specs, steps and actions as the bridge's messages, and back."""

import base64
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple

from reverie_unity.client import Message, RelayError


class Behaviour:
    def __init__(self, name: str, spec: Any, agents: int, float_images: bool) -> None:
        self.name = name
        self.spec = spec
        self.agents = agents
        # Sensors need not have names, nor different ones.
        self._keys = [f"{index}_{each.name}".rstrip("_") for index, each in enumerate(spec.observation_specs)]
        self._is_image = [len(each.shape) == 3 and not float_images for each in spec.observation_specs]

    def declaration(self) -> Message:
        observations = {
            key: {"shape": list(each.shape), "dtype": "uint8" if is_image else "float32"}
            for key, each, is_image in zip(
                self._keys, self.spec.observation_specs, self._is_image, strict=True
            )
        }
        return {
            "agents": self.agents,
            "observations": observations,
            "continuous": self.spec.action_spec.continuous_size,
            "discrete": list(self.spec.action_spec.discrete_branches),
        }

    def reports(self, decisions: Any, endings: Any) -> list[Message]:
        reports = []
        for row, interrupted in enumerate(endings.interrupted):
            reports.append(self._report(endings, row) | {"end": "truncated" if interrupted else "terminated"})
        for row in range(len(decisions)):
            reports.append(self._report(decisions, row))
            if decisions.action_mask is not None:
                # Unity marks what is forbidden, and the bridge what is allowed.
                forbidden = np.concatenate([branch[row] for branch in decisions.action_mask])
                reports[-1]["mask"] = (~forbidden).tolist()
        return reports

    def actions(self, decisions: Any, answers: dict[str, Message]) -> Any:
        """An agent that no policy drives gets zeros, as in ML-Agents."""
        empty = self.spec.action_spec.empty_action(len(decisions))
        for row, identity in enumerate(decisions.agent_id):
            if (answer := answers.get(self._id(identity))) is not None:
                empty.continuous[row] = answer["continuous"]
                empty.discrete[row] = answer["discrete"]
        return ActionTuple(empty.continuous, empty.discrete)

    def _id(self, identity: int) -> str:
        return f"{self.name}/{identity}"

    def _report(self, steps: Any, row: int) -> Message:
        observation = {
            key: _encoded(key, rows[row], is_image)
            for key, rows, is_image in zip(self._keys, steps.obs, self._is_image, strict=True)
        }
        return {
            "id": self._id(steps.agent_id[row]),
            "behaviour": self.name,
            "observation": observation,
            "reward": float(steps.reward[row] + steps.group_reward[row]),
        }


def _encoded(key: str, values: np.ndarray, is_image: bool) -> str:
    if is_image and not 0 <= values.min() <= values.max() <= 1:
        raise RelayError(f"The observation {key} has three axes but leaves 0 to 1. Pass --float-images.")
    raw = np.rint(values * 255).astype(np.uint8) if is_image else values.astype("<f4")
    return base64.b64encode(raw.tobytes()).decode()

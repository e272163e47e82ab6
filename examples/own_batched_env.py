"""Your own batched env: every slot steps in the same few tensor operations."""

import torch
from gymnasium.spaces import Box
from torch import Tensor

import reverie as rv

TIME_LIMIT = 20
SPEED = 0.2
GOAL_RADIUS = 0.15


class Homing:
    """Steer a point to the origin. Each step costs the distance that is left."""

    def __init__(self, num_envs: int = 64) -> None:
        self.spec = rv.Spec(
            observation_space=Box(-1, 1, (2,)),
            action_space=Box(-1, 1, (2,)),
            num_envs=num_envs,
            max_episode_steps=TIME_LIMIT,
        )
        self.generator = torch.Generator()
        self.position = torch.zeros(num_envs, 2)
        self.elapsed = torch.zeros(num_envs, dtype=torch.int64)
        self.ended = torch.ones(num_envs, dtype=torch.bool)

    def reset(self, seed: int) -> rv.Step:
        self.generator.manual_seed(seed)
        self.ended = torch.ones_like(self.ended)
        return self.step(torch.zeros_like(self.position))

    def step(self, action: Tensor) -> rv.Step:
        # A slot that showed its final observation ignores this action, and starts again.
        first = self.ended
        start = 2 * torch.rand(self.position.shape, generator=self.generator) - 1
        moved = (self.position + SPEED * action).clamp(-1, 1)
        self.position = torch.where(first.unsqueeze(1), start, moved)
        self.elapsed = torch.where(first, 0, self.elapsed + 1)
        distance = self.position.norm(dim=1)
        arrived = ~first & (distance < GOAL_RADIUS)
        self.ended = arrived | (self.elapsed >= TIME_LIMIT)
        return rv.Step(
            obs=self.position,
            reward=torch.where(first, 0.0, -distance),
            # The time limit ends an episode but leaves cont at 1, so the agent still bootstraps.
            cont=(~arrived).float(),
            first=first,
            last=self.ended,
            ready=torch.ones_like(first),
        )

    def close(self) -> None:
        """There is nothing to release."""

    # These two are optional. With them, a run resumes exactly.
    def state_dict(self) -> dict[str, Tensor]:
        return {
            "generator": self.generator.get_state(),
            "position": self.position,
            "elapsed": self.elapsed,
            "ended": self.ended,
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.generator.set_state(state["generator"])
        self.position = state["position"]
        self.elapsed = state["elapsed"]
        self.ended = state["ended"]


def main() -> None:
    print(rv.check_env(Homing, steps=100))
    rv.train("ppo", Homing, steps=12_000, eval_episodes=128)


if __name__ == "__main__":
    main()

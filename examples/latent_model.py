"""A model with a latent state: it turns a picture into a few numbers, and the planner works on those."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import reverie as rv

SIDE = 12
Info = dict[str, Any]


class Spotlight(gymnasium.Env):
    """Steer a spot of light to the middle of the picture. Each step costs its distance from there."""

    observation_space = Box(0, 255, (SIDE, SIDE), np.uint8)
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2)
        return self._photograph(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        self.place = np.clip(self.place + 0.3 * action, -1, 1)
        return self._photograph(), -float(np.linalg.norm(self.place)), False, False, {}

    def _photograph(self) -> np.ndarray:
        rows, columns = np.exp(-4 * (np.linspace(-1, 1, SIDE) - self.place[:, None]) ** 2)
        return (255 * np.outer(rows, columns)).astype(np.uint8)


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, outputs))


class LatentModel(rv.Model):
    def __init__(self, spec: rv.Spec, *, latent: int = 8, updates: int = 500) -> None:
        super().__init__(spec)
        self.updates = updates
        self.encoder = network(SIDE * SIDE, latent)
        self.decoder = network(latent, SIDE * SIDE)
        self.dynamics = network(latent + 2, latent)
        self.reward = network(latent, 1)
        self.optimizer = rv.Adam(self.parameters(), 5e-3)

    def encode(self, obs: Tensor) -> Tensor:
        return self.encoder(obs.flatten(1) / 255).tanh()

    def decode(self, state: Tensor) -> Tensor:
        """For `model.png`, supplied functions and agents that train in the model. Planners do without."""
        return (255 * self.decoder(state)).clamp(0, 255).view(-1, SIDE, SIDE).to(torch.uint8)

    def predict(self, state: Tensor, action: Tensor) -> rv.Prediction:
        following = state + self.dynamics(torch.cat([state, action], dim=1))
        reward = self.reward(following).squeeze(1)
        return rv.Prediction(state=following, reward=reward, cont=torch.ones_like(reward))

    def fit(self, data: rv.Transitions) -> dict[str, Tensor]:
        for rows in torch.randint(len(data.obs), (self.updates, 64)):
            prediction = self.predict(self.encode(data.obs[rows]), data.action[rows])
            seen = data.next_obs[rows]
            loss = mse_loss(prediction.state, self.encode(seen))
            loss = loss + mse_loss(prediction.reward, data.reward[rows, 0])
            # Without the picture to account for, every state could shrink to one point.
            loss = loss + 10 * mse_loss(self.decoder(prediction.state), seen.flatten(1) / 255)
            self.optimizer.minimize(loss)
        return {"model_loss": loss.detach()}


def main() -> None:
    options = {"horizon": 4, "warmup_steps": 300, "fit_every": 100, "steps": 400}
    rv.train("mpc", Spotlight, max_episode_steps=10, model=LatentModel, **options)


if __name__ == "__main__":
    main()

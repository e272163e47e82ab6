"""Your own encoder: any torch module that turns a batch of inputs into `[batch, features]`."""

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

import reverie as rv


class FourierFeatures(nn.Module):
    """The inputs, beside the sines and cosines of learned projections of them."""

    # A parameter with a default is an option: `encoder.waves`.
    def __init__(self, space: Box, *, waves: int = 16) -> None:
        super().__init__()
        self.projection = nn.Linear(space.shape[0], waves)

    def forward(self, inputs: Tensor) -> Tensor:
        phases = self.projection(inputs)
        return torch.cat([inputs, phases.sin(), phases.cos()], dim=1)


def main() -> None:
    encoder = {"name": FourierFeatures, "waves": 8}
    # A preset is tuned for the default encoder.
    run = rv.train("ppo", "CartPole-v1", encoder=encoder, preset="none", steps=10_000)
    # Loading runs no code that a file names, so it needs the class again.
    policy = rv.load(run.path, encoder=FourierFeatures)
    print(rv.evaluate(policy, episodes=5).mean)


if __name__ == "__main__":
    main()

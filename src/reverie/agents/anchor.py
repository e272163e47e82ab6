"""Holding a fine-tuned policy near the one that it started from, until its critics know the real env."""

from typing import Any

import torch
from torch import Tensor, nn

from reverie.core.options import Options, option
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.layers import Target
from reverie.nets.optim import Rate

USUAL_ANCHOR = "exponential:0.1:0.001:100000steps"


class AnchorOptions(Options):
    anchor: Schedule = option(
        0.0,
        "Weight of the KL divergence from init_from's policy; from 0.1 down if that is an offline one.",
        low=0,
    )


class Anchor(Target):
    """Critics from a log overrate the actions that it lacks, and an actor would seek those."""

    def __init__(self, network: nn.Module, weight: Schedule) -> None:
        super().__init__(network)
        self.rate = Rate(weight)
        self.is_set = nn.Buffer(torch.tensor(False))

    def set_here(self) -> None:
        """Until then it holds nothing: a policy that was not loaded is not worth staying near."""
        self.hard_update()
        self.is_set.fill_(True)

    @property
    def weight(self) -> Tensor:
        return self.rate.value * self.is_set

    @torch.no_grad()
    def actor_forward(self, inputs: Tree) -> Tensor:
        network: Any = self.network
        return network.actor_forward(inputs)


def anchor_for(config: Any, network: nn.Module) -> Anchor | None:
    return None if config.anchor.is_zero else Anchor(network, config.anchor)

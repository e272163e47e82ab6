"""Which actions an env allows in a state, learned from its masks, so that imagined episodes have them too."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from reverie.core import masks, tree
from reverie.core.records import Spec, Transitions
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.nets.encoders import Identity
from reverie.nets.features import Inputs
from reverie.nets.layers import MLP
from reverie.nets.normalizers import Scaler
from reverie.nets.optim import Adam

HIDDEN = (64, 64)
LEARNING_RATE = 5e-3
UPDATES_A_FIT = 60
BATCH_SIZE = 128


class MaskPredictor(nn.Module):
    """Without it, a learner would value the forbidden actions, whose outcomes no model has seen."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.choices = masks.Choices(spec.action_space)
        self.inputs = Inputs(spec.observation_space, scale_images=False, frame_stack=spec.frame_stack)
        self.flatten = Identity(self.inputs.space)
        self.normalizer = Scaler(self.flatten.size)
        with forked(torch.device("cpu"), 0):
            self.network = MLP(self.flatten.size, HIDDEN, self.choices.width, output_gain=0.01)
        self.optimizer = Adam(self.network.parameters(), LEARNING_RATE)

    def fit(self, data: Transitions) -> Tensor:
        """Returns the fraction of the masks that it then gets wrong."""
        assert data.action_mask is not None
        rows = self.flatten(self.inputs(data.obs))
        self.normalizer.fit(rows)
        rows = self.normalizer(rows)
        for chosen in torch.randint(len(rows), (UPDATES_A_FIT, BATCH_SIZE), device=rows.device):
            inputs, allowed = tree.take((rows, data.action_mask), chosen)
            loss = functional.binary_cross_entropy_with_logits(self.network(inputs), allowed.float())
            self.optimizer.minimize(loss)
        return (self(data.obs) != data.action_mask).any(1).float().mean()

    @torch.no_grad()
    def forward(self, obs: Tree) -> Tensor:
        """The likeliest choice of each component is always allowed."""
        logits = self.network(self.normalizer(self.flatten(self.inputs(obs)))).nan_to_num()
        return (logits > 0) | (logits == self.choices.highest(logits))

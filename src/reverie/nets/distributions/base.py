"""What every distribution offers.

A distribution takes `inputs` numbers a row from a network. A sample is `[B, width]` floats in the
distribution's own terms, and `action` turns it into the env's. Scores are one number a row.
"""

import torch
from gymnasium import Space
from torch import Tensor, nn

from reverie.core import masks, tree
from reverie.core.errors import ReverieError
from reverie.core.records import Decision
from reverie.core.tree import Tree


class Distribution(nn.Module):
    """The base of an action distribution, which is built with one leaf of the action space.

    A subclass sets `inputs` and `width`, and writes `sample`, `mode`, `log_prob` and `action`. TRPO, PPG and
    `invariance` also need `kl`.
    """

    takes: tuple[type[Space], ...] = (Space,)
    inputs: int
    """The parameters that the network gives for each row."""
    width: int
    """The numbers in a sample."""
    choices: int = 0
    """The columns of an action mask that `masked` takes."""

    def sample(self, params: Tensor) -> Tensor:
        """A `[B, width]` draw."""
        raise NotImplementedError

    def mode(self, params: Tensor) -> Tensor:
        """The likeliest sample."""
        raise NotImplementedError

    def log_prob(self, params: Tensor, sample: Tensor) -> Tensor:
        """The `[B]` log-probabilities of samples."""
        raise NotImplementedError

    def action(self, sample: Tensor) -> Tree:
        """Samples as actions in the env's own units."""
        raise NotImplementedError

    def sample_of(self, action: Tree) -> Tensor:
        """The way back from `action`."""
        raise ReverieError(
            f"This agent needs a distribution with `sample_of`, which {type(self).__name__} lacks."
        )

    def entropy(self, params: Tensor) -> Tensor:
        """A one-sample estimate, for distributions with no formula."""
        return -self.log_prob(params, self.sample(params))

    def masked(self, params: Tensor, mask: Tensor) -> Tensor:
        """`params` with no probability left on the forbidden choices. Here they are taken for logits."""
        return masks.masked(params, mask) if self.choices else params

    def apply_mask(self, params: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return params
        if mask.shape[1] != self.choices:
            raise ReverieError(
                "The env gives action masks, and this distribution of your own cannot obey them. Give it "
                "`choices` and, unless its inputs are logits, `masked`; or set action_masks to false."
            )
        return self.masked(params, mask)

    def rsample(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """A Box action from -1 to 1 that gradients flow through, and its log-probability."""
        raise ReverieError(f"This agent needs a squashed distribution, which {type(self).__name__} is not.")

    def describe(self, params: Tensor) -> Tree:
        """All that fixes each row's distribution, its own weights included. `kl` compares two of these."""
        return params

    def kl(self, before: Tree, after: Tree) -> Tensor:
        """The KL divergence of `after` from `before`: the mean under `before` of their log ratio."""
        raise ReverieError(f"This agent needs a distribution with `kl`, which {type(self).__name__} lacks.")

    def mean_kl(self, params: Tensor, moved: Tensor) -> Tensor:
        """From the policy of `params`, which gets no gradient, to that of `moved`."""
        return self.kl(tree.map_leaves(Tensor.detach, self.describe(params)), self.describe(moved)).mean()

    def check_has_kl(self) -> None:
        described = self.describe(torch.zeros(1, self.inputs))
        self.kl(described, described)

    def decide(self, params: Tensor, explore: bool) -> Decision:
        """The likeliest action, or a drawn one with the `sample` and `log_prob` that an update needs."""
        if not explore:
            return Decision(self.action(self.mode(params)))
        sample = self.sample(params)
        return Decision(self.action(sample), {"sample": sample, "log_prob": self.log_prob(params, sample)})

"""Your own loss: a variant of PPO that replaces one method, and keeps the rest of the update."""

from torch import Tensor

import reverie as rv


class SPO(rv.PPO):
    """Simple policy optimisation (Xie et al. 2025): a quadratic penalty on the ratio, in place of clipping.

    A clipped ratio has no gradient, so nothing brings it back. This one is drawn to 1 + clip where the
    advantage is positive, and to 1 - clip where it is negative.
    """

    def compute_policy_loss(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        ratio = log_ratio.exp()
        penalty = advantage.abs() * (ratio - 1).square() / (2 * self.clip.value)
        return (penalty - ratio * advantage).mean()


def main() -> None:
    # The loss is only tensor arithmetic, so capture=True may compile it with the rest of the update.
    rv.train(SPO, "CartPole-v1", capture=True)


if __name__ == "__main__":
    main()

"""Deep Q-learning (Mnih et al. 2015), with the switches that make up Rainbow (Hessel et al. 2018)."""

import torch
from torch import Tensor

from reverie.agents.capturing import captured
from reverie.agents.configs import QLearningConfig
from reverie.agents.q_learning import QLearner
from reverie.core.errors import ReverieError
from reverie.core.losses import categorical_projection, spread_atoms
from reverie.core.masks import masked
from reverie.core.options import option
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.action_values import pick
from reverie.nets.layers import Target
from reverie.nets.optim import Adam


class DQNConfig(QLearningConfig):
    categorical: bool = option(False, "Learn the distribution of returns on a grid of atoms (C51).")
    atoms: int = option(51, "Atoms of the categorical head.", low=2, high=1001)
    v_min: float = option(-100.0, "The lowest atom, in the units of the rewards that it learns from.")
    v_max: float = option(100.0, "The highest atom.")
    even_atoms: bool = option(False, "Space the atoms evenly, as C51 does, not more densely near 0.")

    def check(self) -> None:
        if self.v_min >= self.v_max:
            raise ReverieError(f"v_min must lie below v_max, but they are {self.v_min} and {self.v_max}.")


class DQN(QLearner):
    """Deep Q-learning: off-policy, for Discrete actions."""

    Config = DQNConfig
    config: DQNConfig
    atoms: Tensor

    def __init__(self, spec: Spec, config: DQNConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        (encoder,), features = self.build_encoders()
        self.network = self.build_q_network(encoder, features, config.atoms if config.categorical else 1)
        self.target = Target(self.network)
        atoms = spread_atoms(config.v_min, config.v_max, config.atoms, config.even_atoms)
        self.register_buffer("atoms", atoms, persistent=False)
        self.optimizer = Adam(
            self.network.parameters(), config.lr, max_grad_norm=config.max_grad_norm, eps=config.adam_eps
        )

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        values = self._means(self.network(self.inputs(step.obs), explore))
        if explore:
            values, carry = self.noise(values, step, carry)
        return self.chooser.best(values, step), carry

    @captured
    def update(self, batch: Transitions) -> Metrics:
        target = self.target_values(batch)
        scores = pick(self.network(self.inputs(batch.obs), True), self.chooser.index(batch.action))
        metrics: Metrics = {"q": self._means(scores.detach()).mean()} | self.noise.metrics()
        if self.config.categorical:
            # The divergence has cross-entropy's gradient, and is 0 for a transition that is fully learned.
            losses = errors = (torch.xlogy(target, target) - target * scores.log_softmax(1)).sum(1)
            metrics["edge_mass"] = (target[:, 0] + target[:, -1]).mean()
        else:
            # Squared error, because its minimum is the mean return. Huber's is biased by a rare large reward.
            errors = scores.squeeze(1) - target
            losses = errors.square()
        loss = batch.weighted_mean(losses, errors)
        self.optimizer.minimize(loss)
        return {"q_loss": loss.detach()} | metrics

    @torch.no_grad()
    def target_values(self, batch: Transitions) -> Tensor:
        """A value for each transition; with the categorical head, a probability for each atom."""
        following = self.inputs(batch.next_obs)
        scores = self.target(following)
        with self.acting():
            judge = self.network(following) if self.network.picks_next_action else scores
        best = pick(scores, masked(self._means(judge), batch.next_action_mask).argmax(1))
        rewards = self.rewards(batch.reward)
        reward, discount = n_step_return(rewards, batch.cont, batch.valid, self.config.gamma)
        if self.config.categorical:
            return categorical_projection(best.softmax(1), self.atoms, reward, discount)
        return bootstrap(reward, discount, best.squeeze(1))

    def value(self, obs: Tree) -> Tensor:
        """The best action's value for raw observations, in the units of the rewards that it learns from."""
        return self._means(self.network(self.inputs(obs))).amax(1)

    def return_distribution(self, obs: Tree, mask: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
        if not self.config.categorical:
            return None
        scores = self.network(self.inputs(obs))
        probabilities = pick(scores, masked(self._means(scores), mask).argmax(1)).softmax(1)
        return (self.atoms / self.rewards.scale).expand_as(probabilities), probabilities

    def _means(self, scores: Tensor) -> Tensor:
        return (scores.softmax(-1) * self.atoms).sum(-1) if self.config.categorical else scores.squeeze(-1)


class RainbowConfig(DQNConfig):
    batch_size: int = option(64)
    categorical: bool = option(True)
    dueling: bool = option(True)
    noisy: bool = option(True)
    prioritized: bool = option(True)
    epsilon: Schedule = option(0.0)


class Rainbow(DQN):
    """DQN with every switch on: dueling, noisy nets, the categorical head and priorities."""

    Config = RainbowConfig

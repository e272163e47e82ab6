"""Implicit quantile networks (Dabney et al. 2018)."""

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from reverie.agents.base import OffPolicyConfig
from reverie.agents.capturing import captured
from reverie.agents.dqn import DQNConfig
from reverie.agents.memory import RememberingAgent, ReplayedMemoryOptions
from reverie.agents.modes import eval_mode
from reverie.core.counters import Counters
from reverie.core.losses import quantile_loss
from reverie.core.masks import masked
from reverie.core.options import option
from reverie.core.parts import Part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.explore.noise import build_noise
from reverie.nets.action_values import Chooser, QuantileNetwork, build_q_network, pick
from reverie.nets.encoders import Identity
from reverie.nets.layers import Target
from reverie.nets.optim import build_adam

SHOWN_QUANTILES = 200
VECTOR_FEATURES = 64


class IQNConfig(ReplayedMemoryOptions, OffPolicyConfig):
    batch_size: int = option(64)
    hidden: tuple[int, ...] = option((128,))
    n_step: int = option(3)
    updates_per_step: float = option(0.25)
    max_grad_norm: float | None = option(10.0)
    noise: Part = DQNConfig.noise
    epsilon: Schedule = DQNConfig.epsilon
    target_every: int = DQNConfig.target_every
    network: Part = DQNConfig.network
    dueling: bool = DQNConfig.dueling
    noisy: bool = DQNConfig.noisy
    noise_scale: float = DQNConfig.noise_scale
    layer_norm: bool = DQNConfig.layer_norm
    adam_eps: float = DQNConfig.adam_eps
    quantiles: int = option(
        8, "Quantile levels drawn for each transition, and as many for its target.", low=1, high=256
    )
    act_quantiles: int = option(16, "Evenly spread levels whose mean ranks the actions.", low=1, high=1024)
    cvar: float = option(
        1.0, "Act on the mean of this worst fraction of returns; 1 is neutral.", above=0, high=1
    )
    kappa: float = option(0.05, "Huber threshold: errors below it count quadratically.", low=0)


class IQN(RememberingAgent):
    """Implicit quantile networks: off-policy, for Discrete actions. It can avoid risk."""

    Config = IQNConfig
    config: IQNConfig
    action_spaces = (Discrete,)
    joint_actions = False
    default_num_envs = 4
    acting_options = ("cvar",)

    def __init__(self, spec: Spec, config: IQNConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.noise = build_noise(config.noise, spec.action_space, config.epsilon)
        self.chooser = Chooser(spec.action_space)
        (encoder,), features = self.build_encoders()
        if isinstance(encoder, Identity):
            # A level gates the features, so it could say nothing about an observation of zeros.
            encoder = nn.Sequential(encoder, nn.Linear(features, VECTOR_FEATURES), nn.ReLU())
            features = VECTOR_FEATURES
        self.network = QuantileNetwork(
            build_q_network(config, encoder, features, self.chooser.choices), features
        )
        self.target = Target(self.network)
        self.optimizer = build_adam(config, self.network.parameters(), eps=config.adam_eps)

    def initial_noise(self, n: int) -> Tree:
        return self.noise.initial(n)

    def step_schedules(self, counters: Counters) -> None:
        super().step_schedules(counters)
        self.target.copy_on_crossing(counters.steps, self.config.target_every)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        values = self.network(self.inputs(step.obs), self._acting_levels(), explore).mean(2)
        if explore:
            values, carry = self.noise(values, step, carry)
        return self.chooser.best(values, step), carry

    @captured
    def update(self, batch: Transitions) -> Metrics:
        targets = self.target_values(batch)
        levels = torch.rand_like(targets)
        returns = self.network(self.inputs(batch.obs), levels, True)
        quantiles = pick(returns, self.chooser.index(batch.action))
        loss = self.compute_q_loss(batch, quantiles, levels, targets)
        self.optimizer.minimize(loss)
        return {"q_loss": loss.detach(), "q": quantiles.detach().mean(), **self.noise.metrics()}

    def compute_q_loss(
        self, batch: Transitions, quantiles: Tensor, levels: Tensor, targets: Tensor
    ) -> Tensor:
        """The quantile Huber loss of the `[B, quantiles]` returns of the batch's actions, at `levels`."""
        losses = quantile_loss(quantiles, levels, targets, self.config.kappa)
        return batch.weighted_mean(losses, losses)

    @torch.no_grad()
    def target_values(self, batch: Transitions) -> Tensor:
        """`[B, quantiles]` samples of each transition's return."""
        config = self.config
        next_obs = self.inputs(batch.next_obs)
        levels = torch.rand(len(batch.reward), config.quantiles, device=batch.reward.device)
        if self.network.scorer.picks_next_action:
            samples = self.target(next_obs, levels)
            with eval_mode(self):
                ranking = self.network(next_obs, self._acting_levels())
        else:
            # One pass through the encoder serves both.
            both = torch.cat([levels, self._acting_levels().expand(len(levels), -1)], dim=1)
            samples, ranking = self.target(next_obs, both).split([config.quantiles, config.act_quantiles], 2)
        reward, discount = n_step_return(self.rewards(batch.reward), batch.cont, batch.valid, config.gamma)
        best = masked(ranking.mean(2), batch.next_action_mask).argmax(1)
        return bootstrap(reward.unsqueeze(1), discount.unsqueeze(1), pick(samples, best))

    def value(self, obs: Tree) -> Tensor:
        """The best action's value for raw observations, in the units of the rewards that it learns from."""
        return self.network(self.inputs(obs), self._acting_levels()).mean(2).amax(1)

    def return_distribution(self, obs: Tree, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        inputs = self.inputs(obs)
        best = masked(self.network(inputs, self._acting_levels()).mean(2), mask).argmax(1)
        quantiles = pick(self.network(inputs, self._even_levels(SHOWN_QUANTILES)), best)
        return quantiles / self.rewards.scale, torch.full_like(quantiles, 1 / SHOWN_QUANTILES)

    def _acting_levels(self) -> Tensor:
        """Fixed, so that `predict` is a pure function. Their mean return is the CVaR."""
        return self.config.cvar * self._even_levels(self.config.act_quantiles)

    def _even_levels(self, count: int) -> Tensor:
        return ((torch.arange(count, device=self.rewards.scale.device) + 0.5) / count).unsqueeze(0)

"""XQC (Palenicek et al. 2025): SAC with batch norm, weights of unit length and categorical critics."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import OffPolicyConfig
from reverie.agents.capturing import captured, graphs_for
from reverie.agents.memory import CriticOptions, ReplayedMemoryOptions
from reverie.agents.modes import eval_mode
from reverie.agents.sac import SACConfig, SoftActor, check_temperature
from reverie.core.metrics import metrics_when
from reverie.core.options import option
from reverie.core.parts import Part
from reverie.core.records import Metrics, Spec, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.layers import Target, log_parameter
from reverie.nets.networks import Heads, TwinCritics
from reverie.nets.optim import build_adam
from reverie.nets.value_codecs import TwoHot

# Normalised values lie near 1, where these atoms are a tenth apart, as the paper's are. They go on to 19.
ATOMS, REACH_IF_NORMALIZED, REACH = 101, 3.0, 10.0
# The first logits fall by this much with each atom from 0. Bootstrapping would keep far atoms alive for long.
FIRST_SLOPE = 0.2


class XQCConfig(CriticOptions, ReplayedMemoryOptions, OffPolicyConfig):
    lr: Schedule = option("linear:1e-3:1e-4")
    batch_size: int = option(128, "Transitions in each gradient step.", low=2, high=2**20)
    hidden: tuple[int, ...] = option((256, 256))
    warmup_steps: int = option(500)
    tau: float = option(0.02, SACConfig.fields["tau"].help, above=0, high=1)
    actor_every: int = option(3, "Policy delay: critic updates for each of the actor.", low=1)
    temperature: float = option(0.01, SACConfig.fields["temperature"].help, low=0)
    tune_temperature: bool = SACConfig.tune_temperature
    target_entropy: float = option(-0.5, SACConfig.fields["target_entropy"].help)
    shared_encoder: bool | None = SACConfig.shared_encoder
    distribution: Part = SACConfig.distribution
    noise: Part = SACConfig.noise

    def check(self) -> None:
        check_temperature(self.temperature, self.tune_temperature)


class XQC(SoftActor):
    """SAC with well-conditioned critics: it needs fewer real steps, at several times the arithmetic."""

    Config = XQCConfig
    config: XQCConfig
    codec: TwoHot

    def __init__(self, spec: Spec, config: XQCConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.codec = TwoHot(ATOMS, REACH_IF_NORMALIZED if config.normalize_reward else REACH)
        heads = Heads(
            hidden=config.hidden,
            actor_outputs=self.distribution.inputs,
            action_size=self.actions.size,
            critic_outputs=ATOMS,
            batch_norm=True,
            shared_encoder=bool(config.shared_encoder),
        )
        self.network = TwinCritics(self.encoding, self.inputs.space, heads)
        self.network.critics.head.bias.data -= FIRST_SLOPE * (torch.arange(ATOMS) - ATOMS // 2).abs()
        self.target = Target(self.network.critics)
        self.log_temperature = log_parameter(config.temperature, learns=config.tune_temperature)
        actor = [*self.network.actor.parameters(), *self.distribution.parameters(), self.log_temperature]
        self.actor_optimizer = build_adam(config, actor)
        self.critic_optimizer = build_adam(config, self.network.critics.parameters())
        self.updates = torch.tensor(0)

    def update(self, batch: Transitions) -> Metrics:
        self.updates += 1
        metrics, seen = self._step_critics(batch)
        step_actor = partial(graphs_for(self, batch).update, self._step_actor, *seen)
        return metrics | metrics_when(self.updates % self.config.actor_every == 0, step_actor)

    @captured
    def _step_critics(self, batch: Transitions) -> tuple[Metrics, tuple[Tree, Tensor]]:
        """Both ends of the transitions are one batch, so a value and its target share their statistics."""
        critics: Any = self.network.critics
        slow: Any = self.target.network
        obs, next_obs = self.inputs(batch.obs), self.inputs(batch.next_obs)
        count = len(batch.reward)
        features = critics.encoder(obs)
        with torch.no_grad(), eval_mode(self):
            next_features = critics.encoder(next_obs)
            next_action, log_prob = self.distribution.rsample(
                self.network.actor_forward(next_obs, next_features)
            )
            actions = torch.cat([self.actions(batch.action), next_action])
            both = torch.cat([slow.encoder(obs), slow.encoder(next_obs)])
            next_logits = _by_batch(slow.head, both, actions, slice(count, None))
            target = self.target_distribution(batch, next_logits, log_prob)
        logits = _by_batch(critics.head, torch.cat([features, next_features]), actions, slice(count))
        divergences = (torch.xlogy(target, target) - target * logits.log_softmax(2)).sum(2).mean(0)
        loss = batch.weighted_mean(divergences, divergences)
        self.critic_optimizer.minimize(loss)
        critics.head.rescale_weights()
        self.target.soft_update(self.config.tau)
        return {"critic_loss": loss.detach(), "q": self.codec.mean(target).mean()}, (obs, features.detach())

    def target_distribution(self, batch: Transitions, next_logits: Tensor, log_prob: Tensor) -> Tensor:
        """`[B, atoms]`: that of the target critic with the lower mean, moved by the soft reward."""
        first, second = next_logits.softmax(2)
        is_lower = self.codec.mean(first) <= self.codec.mean(second)
        probabilities = torch.where(is_lower.unsqueeze(1), first, second)
        reward, discount = n_step_return(
            self.rewards(batch.reward), batch.cont, batch.valid, self.config.gamma
        )
        soft_values = self.codec.atoms - self.log_temperature.exp() * log_prob.unsqueeze(1)
        return self.codec.project(
            probabilities, bootstrap(reward.unsqueeze(1), discount.unsqueeze(1), soft_values)
        )

    def _step_actor(self, obs: Tree, features: Tensor) -> Metrics:
        actor = self.network.actor
        own_features = features if self.network.shared_encoder else actor.encoder(obs)
        action, log_prob = self.distribution.rsample(
            actor.head.output(actor.head.hidden(own_features, by_batch=True))
        )
        q = self.codec.values(self.network.critics.score(features, action))
        temperature = self.log_temperature.detach().exp()
        loss = temperature * log_prob.mean() - q.amin(0).mean()
        entropy = -log_prob.detach().mean()
        surplus = entropy - self.config.target_entropy * self.actions.size
        # The two terms share no weights, so one step serves both.
        self.actor_optimizer.minimize(loss + self.log_temperature * surplus)
        actor.head.rescale_weights()
        return {"actor_loss": loss.detach(), "entropy": entropy, "temperature": temperature}


def _by_batch(head: Any, features: Tensor, actions: Tensor, wanted: slice) -> Tensor:
    """The logits of the `wanted` rows, under the statistics of all."""
    return head.output(head.hidden(torch.cat([features, actions], dim=1), by_batch=True)[:, wanted])

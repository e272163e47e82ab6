"""DreamerV3 (Hafner et al. 2025): an actor and a critic that learn only from what a world model imagines."""

import copy
import math
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from reverie.agents import world_models
from reverie.agents.base import OffPolicyConfig
from reverie.agents.capturing import captured
from reverie.agents.memory import RememberingAgent, SequenceOptions
from reverie.agents.model_based import LEARNED
from reverie.compile.control import scan
from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.losses import binary_cross_entropy
from reverie.core.masks import mask_of
from reverie.core.options import option
from reverie.core.parts import Part, if_auto, part
from reverie.core.records import Decision, Metrics, Rollout, Spec, Step, Transitions
from reverie.core.returns import lambda_returns
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.models.audit import Foresight
from reverie.models.dream import Dream, DreamNetworks, TaskReward
from reverie.models.rssm import Sizes, TraceRecall, divergences, perceptron
from reverie.models.world import EpisodeStarts, WorldModel
from reverie.nets.actions import bounded
from reverie.nets.distributions import DISTRIBUTIONS
from reverie.nets.layers import Target
from reverie.nets.normalizers import Spread
from reverie.nets.optim import Rate, build_adam
from reverie.nets.value_codecs import TwoHot

# Stored runs name these, so they never change.
SIZES = {
    "tiny": Sizes(deterministic=32, blocks=1, variables=8, classes=4, hidden=(64,)),
    "small": Sizes(deterministic=128, blocks=1, variables=16, classes=8, hidden=(128, 128)),
    "medium": Sizes(deterministic=512, blocks=8, variables=32, classes=8, hidden=(256, 256)),
    "paper": Sizes(deterministic=2048, blocks=8, variables=32, classes=16, hidden=(256, 256, 256)),
}


class DreamerConfig(SequenceOptions, OffPolicyConfig):
    size: Literal["tiny", "small", "medium", "paper"] = option(
        "small", "Of the networks; paper is the published 12M size."
    )
    hidden: tuple[int, ...] | None = option(
        None, "Widths of each network, if not those of `size`.", low=4, high=8192
    )  # type: ignore[assignment]
    gamma: float = option(0.99)
    lr: Schedule = option(1e-3)
    batch_size: int = option(256, "Replayed steps in each gradient step.", low=1, high=2**20)
    updates_per_step: float = option(0.25)
    warmup_steps: int = option(500)
    max_grad_norm: float | None = option(1000.0)
    horizon: int = option(15, "Steps in an imagined episode.", low=1, high=1000)
    rollouts: int = option(128, "Imagined episodes in each update, from replayed states.", low=1, high=2**20)
    gae_lambda: float = option(0.95, "The lambda of its returns.", low=0, high=1)
    entropy_bonus: Schedule = option(3e-4, "Coefficient of the entropy, beside scaled returns.", low=0)
    free_nats: float = option(1.0, "The KL divergence of a state below which it is not lowered.", low=0)
    representation_weight: float = option(0.1, "Of the KL divergence that moves the posterior.", low=0)
    recall_weight: float = option(1.0, "Of the error with which a state recalls earlier observations.", low=0)
    saturation_penalty: float = option(
        3e-4, "Of the actor's squared outputs, so that it can turn back.", low=0
    )
    replay_value_weight: float = option(0.3, "Of the critic's loss on replayed returns.", low=0)
    tau: float = option(0.02, "How far the slow critic, which steadies the critic, moves.", above=0, high=1)
    distribution: Part = part(
        "auto", DISTRIBUTIONS, "The policy's distribution; bounded-normal for a finite Box."
    )

    def check(self) -> None:
        if self.n_step != 1:
            raise ReverieError("n_step would do nothing, since dreamer's returns follow gae_lambda.")
        if self.hidden == ():
            raise ReverieError("hidden needs at least one width.")


class Dreamer(RememberingAgent):
    """Learns in its own world model, for every kind of action, from states or pixels. It has a memory."""

    Config = DreamerConfig
    config: DreamerConfig
    flow = "world-model"
    default_steps = 30_000
    weight_roles: ClassVar = {"critic": ("critic", "level")}

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        if boxes := [leaf for _, leaf in spaces.leaves(spec.action_space) if isinstance(leaf, Box)]:
            distribution = "bounded-normal" if all(bounded(box).all() for box in boxes) else "gaussian"
            config = config.replace(**if_auto(config, distribution=distribution))
        return super().resolve_config(spec, world_models.fitted_to_episodes(spec, config, "sequence_length"))

    def __init__(self, spec: Spec, config: DreamerConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        sizes = replace(SIZES[config.size], hidden=config.hidden or SIZES[config.size].hidden)
        lead = (config.burn_in + 1) / config.sequence_length
        world_models.check_images_fit(self, round(config.batch_size * (1 + lead)))
        self.distribution = self.build_distribution()
        self.codec = TwoHot.for_rewards(config.normalize_reward)
        (encoder,), features = self.build_encoders()
        self.model = DreamNetworks(spec, self.inputs, encoder, features, sizes, self.codec)
        state_size = self.model.rssm.state_size
        self.actor = perceptron(state_size, sizes.hidden, self.distribution.inputs, output_gain=0.01)
        self.critic = perceptron(state_size, sizes.hidden, self.codec.width, output_gain=0)
        self.level = nn.Buffer(torch.zeros(()))
        """The critic gives only a state's difference from this, which follows what all values share."""
        self.recall = TraceRecall(sizes, features)
        self.task_reward = TaskReward(state_size, sizes, self.rewards)
        self.slow_critic = Target(self.critic)
        # Below a usual return, it would magnify the errors of a young model until the entropy collapses.
        self.spread = Spread(least=1.0)
        self.entropy_bonus = Rate(config.entropy_bonus)
        self.starts = EpisodeStarts(spec)
        self.optimizer = build_adam(config, self.parameters())

    def state_sizes(self) -> dict[str, int]:
        return {"policy": self.model.rssm.state_size}

    def update_normalizers(self, steps: Step) -> None:
        super().update_normalizers(steps)
        self.starts.observe(steps)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        distribution = self.distribution
        state, _ = self.model.observe(self.inputs(step.obs), draws=explore)
        params = distribution.apply_mask(self.actor(state), mask_of(step))
        return Decision(
            distribution.action(distribution.sample(params) if explore else distribution.mode(params))
        ), carry

    @captured
    def update(self, batch: Transitions) -> Metrics:
        states, model_loss, metrics = self._model_loss(batch)
        replay_loss = self._replay_value_loss(batch, states)
        spread_out = (
            torch.arange(self.config.rollouts, device=states.device)
            * len(batch.reward)
            // self.config.rollouts
        )
        starts = states.detach().index_select(0, batch.obs.rows.index_select(0, spread_out))
        behaviour_loss, behaviour_metrics = self._behaviour_loss(starts)
        self.optimizer.minimize(model_loss + behaviour_loss + self.config.replay_value_weight * replay_loss)
        self.slow_critic.soft_update(self.config.tau)
        return tree.map_leaves(Tensor.detach, metrics | behaviour_metrics)

    def _model_loss(self, batch: Transitions) -> tuple[Tensor, Tensor, Metrics]:
        """Also returns the state of every step of the batch's sequences."""
        config, model = self.config, self.model
        history = self.inputs(batch.obs)
        features = model.encoder(history.obs)
        states, posterior = model.rssm.observe(features, history, draws=True)
        dynamics, representation = divergences(posterior, model.rssm.prior_logits(states), config.free_nats)
        reconstruction = model.decoder.losses(states, history.obs, batch.obs.obs)
        of_steps = reconstruction + dynamics + config.representation_weight * representation
        of_steps = of_steps + config.recall_weight * self.recall.errors(states, features, history.restarts)
        sequences = batch.obs.rows // history.restarts.shape[1]

        arrivals = states.index_select(0, batch.next_obs.rows)
        reward_logits, cont_logit = model.outcome(arrivals)
        reward_loss = self.codec.losses(reward_logits, self.rewards(batch.reward[:, 0]))
        losses = reward_loss + binary_cross_entropy(cont_logit, batch.cont[:, 0])
        losses = losses + of_steps.view_as(history.restarts).mean(1).index_select(0, sequences)
        if batch.action_mask is not None:
            allowed = model.allowed(states.index_select(0, batch.obs.rows))
            losses = losses + binary_cross_entropy(allowed, batch.action_mask.float()).sum(1)
        raw_reward = batch.reward if batch.task_reward is None else batch.task_reward
        task_reward_loss = self.task_reward.loss(arrivals, raw_reward[:, 0], self.rewards.scale)
        parts = {"reconstruction_loss": reconstruction, "state_kl": dynamics, "reward_loss": reward_loss}
        return (
            states,
            batch.weighted_mean(losses, losses) + task_reward_loss,
            {name: each.mean() for name, each in parts.items()},
        )

    def _replay_value_loss(self, batch: Transitions, states: Tensor) -> Tensor:
        """The critic learns the returns of the real sequences too, and through it so does the model."""
        logits, ends = self.critic(states), batch.next_obs.rows
        with torch.no_grad():
            given = (self.rewards(batch.reward[:, 0]), batch.cont[:, 0], batch.valid[:, 0])
            placed = [each.new_zeros(len(states)).index_copy(0, ends, each) for each in given]
            reward, cont, valid, value = (
                each.view_as(batch.obs.restarts).T for each in (*placed, self._values(logits))
            )
            returns = lambda_returns(reward, cont, value, valid, self.config.gamma, self.config.gae_lambda)
        targets = returns.T.flatten()[ends] - self.level
        return self.codec.losses(logits.index_select(0, batch.obs.rows), targets).mean()

    def _values(self, logits: Tensor) -> Tensor:
        return self.level + self.codec.values(logits)

    def _behaviour_loss(self, starts: Tensor) -> tuple[Tensor, Metrics]:
        """REINFORCE with the critic as its baseline, and the critic's loss, on imagined episodes."""
        config, codec, distribution = self.config, self.codec, self.distribution
        shape = (config.horizon + 1, len(starts))
        with torch.no_grad():
            states, samples = (each.flatten(0, 1) for each in scan(self._imagine_step, starts, (), shape[0]))
            reward_logits, cont_logit = self.model.outcome(states)
            reward, cont = codec.values(reward_logits).view(shape), cont_logit.sigmoid().view(shape)
        logits = self.critic(states)
        decided = slice(-len(starts))
        with torch.no_grad():
            value = self._values(logits).view(shape)
            is_arrival = (torch.arange(shape[0], device=starts.device) > 0).unsqueeze(1).expand(shape)
            returns = lambda_returns(reward, cont, value, is_arrival, config.gamma, config.gae_lambda)[1:]
            weights = torch.where(is_arrival, config.gamma * cont, 1.0).cumprod(0)[:-1].flatten()
            surplus = returns - value[:-1]
            # While values grow, the critic lags in all states alike. That would only be noise to REINFORCE.
            advantage = ((surplus - surplus.mean(1, keepdim=True)) / self.spread(returns)).flatten()
            self.level.add_((weights * surplus.flatten()).mean())
            slow_value = codec.values(self.slow_critic(states[decided]))
            targets = codec.encode(returns.flatten() - self.level) + codec.encode(slow_value)

        outputs = self.actor(states[decided])
        params = self._masked(outputs, states[decided])
        entropy = distribution.entropy(params)
        gains = (
            distribution.log_prob(params, samples[decided]) * advantage + self.entropy_bonus.value * entropy
        )
        # A saturated softmax or tanh passes no gradient, so it would keep what a young model taught it.
        saturation = config.saturation_penalty * outputs.square().sum(1)
        actor_loss = (weights * (saturation - gains)).mean()
        critic_loss = -(weights * (targets * logits[decided].log_softmax(1)).sum(1)).mean()
        metrics: Metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss}
        return actor_loss + critic_loss, metrics | {"entropy": entropy.mean(), "q": returns[0].mean()}

    def _imagine_step(self, state: Tensor, _: tuple[()]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        sample = self.distribution.sample(self._masked(self.actor(state), state))
        action = self.model.actions(self.distribution.action(sample))
        return self.model.rssm.imagine(state, action), (state, sample)

    def _masked(self, outputs: Tensor, states: Tensor) -> Tensor:
        """In imagination, where the masks too are the model's."""
        return self.distribution.apply_mask(outputs, self.model.mask(states) if self.took_masks else None)

    def as_model(self) -> Dream:
        return Dream(self.spec, self.model, self.task_reward, self.inputs, self.rewards)

    def as_world(self) -> WorldModel:
        """What `load_model` gives."""
        learned = Part.choose("function", LEARNED, "learned")
        with_weights_on_cpu = copy.deepcopy(self.as_model()).cpu()
        world = WorldModel(self.spec, with_weights_on_cpu, learned, learned, margin=math.inf)
        world.starts.load_state_dict(self.starts.state_dict())
        world.is_fitted = bool(self.task_reward.is_fitted)
        return world.to(self.spec.device).eval()

    def foresee(self, rollout: Rollout, context: int) -> Foresight:
        return self.as_model().foresee(rollout, context)

    def value(self, obs: Tree) -> Tensor:
        """Of episodes that start with these raw observations, in the units of the rewards it learns from."""
        return self._values(self.critic(self.as_model().encode(obs)))

"""TD-MPC2 (Hansen et al. 2024): a short plan in a latent model, with a learned value for all that follows."""

from typing import Any, ClassVar, Literal, NoReturn

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.agents import world_models
from reverie.agents.base import Agent, OffPolicyConfig
from reverie.agents.capturing import captured
from reverie.agents.modes import eval_mode
from reverie.agents.planning import Planning
from reverie.agents.sac import SACConfig
from reverie.core import tree
from reverie.core.errors import ReverieError
from reverie.core.losses import binary_cross_entropy
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Rollout, Spec, Step, Transitions
from reverie.core.returns import bootstrap
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.explore.noise import NOISES, build_noise
from reverie.models.audit import Foresight
from reverie.models.latent import SIMPLEX, LatentModel, LatentWorld
from reverie.nets.actions import ActionFeatures
from reverie.nets.layers import MLP, Target, TrainingOnly
from reverie.nets.normalizers import Spread
from reverie.nets.optim import build_adam
from reverie.nets.value_codecs import NORMALIZED_UNIT, TwoHot
from reverie.planners.base import Planner
from reverie.planners.lookahead import Guide, Lookahead
from reverie.planners.sampling import CEM, MPPI, RandomShooting

# The hidden layers, the latent state and the number of critics. Stored runs name these, so they never change.
SIZES = {
    "tiny": ((64, 64), 32, 2),
    "small": ((128, 128), 64, 2),
    "medium": ((256, 256), 128, 2),
    "paper": ((512, 512), 512, 5),
}
PLANNERS = {"none": None, "mppi": MPPI, "cem": CEM, "random-shooting": RandomShooting}
# Added to the policy's mean, before the squash, in the candidates that follow it.
PRIOR_NOISE = 0.5
# The rewards' scale rests on so many of them. If it fell as the agent improves, states that are seldom
# replayed would keep values in the old, larger units, and the planner would seek them out.
SCALING_REWARDS = 500
# A recurring reward is then scaled to at most 13, and the last atom lies at 4,400.
ATOMS, REACH = 101, 13.0
# A plan of three steps has no shape in time for the noise to follow.
SHORT_SEARCH = {"fade": False, "fresh": 0, "polish": False, "finest": 0.2, "from_policy": 16}


class TDMPC2Config(OffPolicyConfig):
    size: Literal["tiny", "small", "medium", "paper"] = option(
        "small", "Of the networks; paper has 5 million weights."
    )
    hidden: tuple[int, ...] | None = option(
        None, "Widths of each network, if not those of `size`.", low=1, high=8192
    )  # type: ignore[assignment]
    latent: int | None = option(
        None, "Numbers in the latent state, if not those of `size`.", low=8, high=8192
    )
    batch_size: int = option(128, "Sequences in each gradient step.", low=1, high=2**20)
    n_step: int = option(3, "Steps that the model is unrolled in training.", low=1, high=100)
    max_grad_norm: float | None = option(20.0)
    warmup_steps: int = option(500)
    rho: float = option(0.5, "Each further step of a sequence counts this much of the last.", above=0, high=1)
    consistency_weight: float = option(20.0, "Of the predicted latent states' squared error.", low=0)
    reward_weight: float = option(0.1, "Of the reward's cross-entropy.", low=0)
    value_weight: float = option(0.1, "Of the critics' cross-entropy.", low=0)
    entropy_bonus: float = option(1e-4, "Of the policy's entropy, for each dimension of the action.", low=0)
    tau: float = SACConfig.tau
    planner: Part = part("mppi", PLANNERS, "Searches for the best actions; none acts by the policy alone.")
    horizon: int = option(3, "Steps that a plan looks ahead.", low=1, high=100)
    distribution: Part = SACConfig.distribution
    noise: Part = part("normal", NOISES, "Action noise, added while it explores.")
    lr: Schedule = option(1e-3)

    def check(self) -> None:
        if self.latent is not None and self.latent % SIMPLEX:
            raise ReverieError(f"latent must be a multiple of {SIMPLEX}, not {self.latent}.")


class TDMPC2(Planning, Agent):
    """Plans in a latent model, or acts by its policy alone: for bounded Box actions, also from pixels."""

    Config = TDMPC2Config
    config: TDMPC2Config
    flow = "world-model"
    action_spaces = (Box,)
    acting_options = ("planner", "horizon", "capture")
    default_steps = 30_000
    needs_windows = True
    can_act_without_planner = True
    weight_roles: ClassVar = {"critic": ("critics",)}

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        if config.planner.members:
            config = config.replace(planner=SHORT_SEARCH | config.planner.as_table())
        config = world_models.fitted_to_episodes(spec, config, "n_step")
        return super().resolve_config(spec, world_models.with_small_shifts(spec, config))

    def __init__(self, spec: Spec, config: TDMPC2Config | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        usual_hidden, usual_latent, critics = SIZES[config.size]
        hidden, latent = config.hidden or usual_hidden, config.latent or usual_latent
        world_models.check_images_fit(self, config.batch_size * (config.n_step + 1))
        self.noise = build_noise(config.noise, spec.action_space)
        self.distribution = self.build_distribution()
        self.actions = ActionFeatures(spec.action_space)
        self.codec = TwoHot(ATOMS, REACH, NORMALIZED_UNIT if config.normalize_reward else 1.0)
        (encoder,), features = self.build_encoders()
        self.model = LatentModel(encoder, features, self.actions.size, hidden, latent, self.codec)
        layers: dict[str, Any] = {"activation": "silu", "layer_norm": True}
        self.policy = MLP(latent, hidden, self.distribution.inputs, output_gain=0.01, **layers)
        self.critics = MLP(
            latent + self.actions.size, hidden, self.codec.width, output_gain=0, members=critics, **layers
        )
        self.target = Target(self.critics)
        self.spread = Spread(least=self.codec.unit)
        self.optimizer = build_adam(config, [*self.model.parameters(), *self.critics.parameters()])
        actor = [*self.policy.parameters(), *self.distribution.parameters()]
        self.policy_optimizer = build_adam(config, actor, eps=1e-5)
        if self.is_planner:
            world = LatentWorld(spec, self.inputs, self.actions, self.model)
            guide = Guide(value=self._state_value, action=self._policy_action)
            lookahead = Lookahead(world, config.horizon, config.gamma, particles=0, guide=guide)
            # It has no weights of its own, so a policy file serves with any planner or none.
            self.search = TrainingOnly()
            self.search.planner = config.planner.build_a(Planner, lookahead)

    @property
    def is_planner(self) -> bool:  # type: ignore[override]
        return bool(self.config.planner.members)

    @property
    def planner(self) -> Any:  # type: ignore[override]
        return self.search.planner

    def update_normalizers(self, steps: Step) -> None:
        self.inputs.observe(steps)
        self.rewards.observe(steps, settles_at=SCALING_REWARDS)

    def initial(self, n: int) -> Tree:
        noise = {"noise": self.noise.initial(n)}
        return noise | {"plan": self.no_plans(n)} if self.is_planner else noise

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        carry = dict(carry)
        if self.is_planner:
            carry["plan"] = self.next_plans(step, carry["plan"], explore)
            units = carry["plan"][:, 0]
        else:
            units = self._policy_action(self.model.encode(self.inputs(step.obs)))
        if explore:
            units, carry["noise"] = self.noise(units, step, carry["noise"])
            units = self._at_random_until_rewarded(units)
        return Decision(self.actions.action(units)), carry

    def _at_random_until_rewarded(self, units: Tensor) -> Tensor:
        """While all plans are worth 0, their mean is to stand still, and that would never find a reward."""
        can_tell = self.config.normalize_reward and self.config.intrinsic.source is None
        has_seen_none = (self.rewards.ceiling.largest == 0) & (self.rewards.mean_square == 0)
        return torch.where(has_seen_none & can_tell, 2 * torch.rand_like(units) - 1, units)

    @captured
    def update(self, batch: Transitions) -> Metrics:
        """Every tensor of steps is `[B * n_step, ...]`, one sequence after another."""
        config, model = self.config, self.model
        assert batch.window is not None
        count, length = batch.valid.shape
        actions = self.actions(batch.window.action)
        # Past its episode's end a sequence holds no steps, and whatever stands there has no weight.
        reward = torch.where(batch.valid, self.rewards(batch.reward), 0.0).flatten()
        cont = torch.where(batch.valid, batch.cont, 1.0).flatten()
        weights = batch.valid * config.rho ** torch.arange(length, device=reward.device) / length
        with torch.no_grad():
            next_latents = model.encode(self.inputs(batch.window.next_obs))
            target = self.target_values(reward, cont, next_latents)

        latents, predicted = model.unroll(
            model.encode(self.inputs(batch.obs)), actions.view(count, length, -1)
        )
        reward_logits, cont_logit = model.outcome(latents, actions)
        value_losses = self.codec.losses(self.critics(torch.cat([latents, actions], dim=1)), target).mean(0)
        steps = {
            "consistency_loss": (predicted - next_latents).square().mean(1),
            "reward_loss": self.codec.losses(reward_logits, reward),
            "critic_loss": value_losses,
            "termination_loss": binary_cross_entropy(cont_logit, cont),
        }
        losses = {name: (weights * each.view(count, length)).sum(1) for name, each in steps.items()}
        total = (
            config.consistency_weight * losses["consistency_loss"]
            + config.reward_weight * losses["reward_loss"]
            + config.value_weight * losses["critic_loss"]
            + losses["termination_loss"]
        )
        self.optimizer.minimize(batch.weighted_mean(total, total))
        metrics = self._step_policy(latents.detach(), weights.flatten() / count)
        self.target.soft_update(config.tau)
        means = {name: each.detach().mean() for name, each in losses.items()}
        return metrics | means | {"q": target.view(count, length)[:, 0].mean(), **self.noise.metrics()}

    def target_values(self, reward: Tensor, cont: Tensor, next_latents: Tensor) -> Tensor:
        """From the encoded real next states, a draw of the policy, and the lower of two target critics."""
        with eval_mode(self):
            action, _ = self.distribution.rsample(self.policy(next_latents))
        next_values = self._two_values(self.target, next_latents, action)
        return bootstrap(reward, self.config.gamma * cont, next_values.amin(0))

    def _step_policy(self, latents: Tensor, weights: Tensor) -> Metrics:
        action, log_prob = self.distribution.rsample(self.policy(latents))
        values = self._two_values(self.critics, latents, action).mean(0)
        gains = (
            values / self.spread(values.detach()) - self.config.entropy_bonus * self.actions.size * log_prob
        )
        loss = -(weights * gains).sum()
        self.policy_optimizer.minimize(loss)
        return {"actor_loss": loss.detach(), "entropy": -log_prob.detach().mean()}

    def _two_values(self, critics: Any, latents: Tensor, action: Tensor) -> Tensor:
        """`[2, B]`, by two of the critics at random."""
        logits = critics(torch.cat([latents, action], dim=1))
        if len(logits) > 2:
            logits = logits.index_select(0, torch.randperm(len(logits), device=logits.device)[:2])
        return self.codec.values(logits)

    def _policy_action(self, latents: Tensor, noise: Tensor | None = None) -> Tensor:
        """From -1 to 1: the likeliest action, or the draw that standard normal `noise` stands for."""
        sample = self.distribution.mode(self.policy(latents))
        return (sample if noise is None else sample + PRIOR_NOISE * noise).tanh()

    def _state_value(self, latents: Tensor) -> Tensor:
        logits = self.critics(torch.cat([latents, self._policy_action(latents)], dim=1))
        return self.codec.values(logits).mean(0)

    def value(self, obs: Tree) -> Tensor:
        """The policy's value for raw observations, in the units of the rewards that it learns from."""
        return self._state_value(self.model.encode(self.inputs(obs)))

    def as_world(self) -> NoReturn:
        raise ReverieError("This model cannot be stepped as an env: td-mpc2 has no decoder. dreamer has.")

    def foresee(self, rollout: Rollout, context: int) -> Foresight:
        """It has no decoder, so its latent states are compared with those of the real observations."""
        obs, action = tree.map_leaves(
            lambda leaf: leaf[context:].transpose(0, 1).flatten(0, 1),
            (rollout.steps.obs, rollout.decisions.action),
        )
        count = rollout.valid.shape[1]
        real = self.model.encode(self.inputs(obs)).view(count, -1, self.model.size)
        actions = self.actions(action).view(count, -1, self.actions.size)[:, 1:]
        latents, predicted = self.model.unroll(real[:, 0], actions)
        reward = self.codec.values(self.model.outcome(latents, actions.flatten(0, 1))[0])
        return Foresight(
            parts={"latent": self.model.size},
            real=real[:, 1:].transpose(0, 1),
            predicted=predicted.view(count, -1, self.model.size).transpose(0, 1),
            reward=reward.view(count, -1).T / self.rewards.scale,
        )

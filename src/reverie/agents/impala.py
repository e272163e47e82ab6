"""IMPALA (Espeholt et al. 2018): an actor-critic whose rollouts may come from older weights."""

import torch
from torch import Tensor

from reverie.agents.base import OnPolicyConfig
from reverie.agents.modes import eval_mode
from reverie.agents.policy_gradient import PolicyGradient, PolicyGradientOptions
from reverie.agents.ppo import PPOConfig
from reverie.core.errors import ReverieError
from reverie.core.options import option
from reverie.core.records import Metrics, Rollout, Spec
from reverie.core.returns import vtrace
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.distributions import Distribution, Gaussian
from reverie.nets.optim import build_adam
from reverie.storage.rollout import RolloutRows

# No momentum, as in the paper's RMSProp. It would add to the actors' lag, and the policy would overshoot.
BETAS = (0.0, 0.99)
# One step a rollout narrows a Gaussian slowly, and while the bounds clip a wide one, its best mean is biased.
FIRST_LOG_STD = -1.0


class ActorsConfig(OnPolicyConfig):
    """For an agent that can learn from actors in other processes. The distributed flow reads it."""

    actors: int = option(
        0, "Ray actors that collect, each on num_envs slots; 0 collects in this process.", low=0, high=4096
    )
    ray_address: str | None = option(
        None, "HOST:PORT of a Ray cluster for the actors, or auto; by default Ray starts on this machine."
    )
    actor_cpus: float = option(1.0, "Cores that Ray sets aside for each actor.", low=0.01, high=1024)
    queue_depth: int = option(1, "Rollouts that each actor may be ahead of the learner.", low=1, high=64)
    actor_timeout: float | None = option(600.0, "Seconds before a silent actor counts as hung.", above=0)
    actor_restarts: int = option(
        3, "How often in a row an actor may die or hang, with no rollout in between.", low=0
    )

    def check(self) -> None:
        if self.ray_address is not None and not self.actors:
            raise ReverieError(
                "ray_address says where the actors run, and actors is 0. Set actors too, or ray_address=none."
            )
        if self.actor_cpus > 1 and self.actor_cpus % 1:
            raise ReverieError(f"Above 1, actor_cpus must be a whole number, not {self.actor_cpus}.")
        if self.actors and self.intrinsic.members:
            raise ReverieError("A bonus scores steps in the learner's process, so intrinsic needs actors=0.")


class IMPALAConfig(PolicyGradientOptions, ActorsConfig):
    lr: Schedule = option("linear:3e-3:0")
    rollout_steps: int = option(128, "Steps in each rollout, over the slots of one actor.", low=1)
    batch_size: int | None = option(  # type: ignore[assignment]
        None, "Transitions in each gradient step; by default the whole rollout.", low=1, high=2**20
    )
    max_grad_norm: float | None = option(0.5)
    entropy_bonus: Schedule = option(0.01)
    normalize_advantage: bool = option(False)
    value_weight: float = PPOConfig.value_weight
    max_rho: float = option(1.0, "V-trace's rho: cap of the importance weight on a step's error.", above=0)
    max_trace: float = option(1.0, "V-trace's c: cap of the weight that carries later errors back.", above=0)


class IMPALA(PolicyGradient):
    """On-policy with V-trace, for every kind of action: its actors may run on many machines."""

    Config = IMPALAConfig
    config: IMPALAConfig
    can_share_encoder = True

    def __init__(self, spec: Spec, config: IMPALAConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.optimizer = build_adam(config, self.parameters(), betas=BETAS, eps=1e-5)

    def build_distribution(self) -> Distribution:
        distribution = super().build_distribution()
        if self.config.distribution.name == "auto" and not self.config.distribution.options:
            for part in distribution.modules():
                if isinstance(part, Gaussian):
                    part.log_std.data.fill_(FIRST_LOG_STD)
        return distribution

    def update(self, batch: Rollout) -> Metrics:
        rows = self.rows_of(batch, self.graphs)
        if not rows.size:
            return {}
        with eval_mode(self):
            columns = self.corrected(rows, batch.decisions.extras)
        metrics = self.optimize(rows, columns)
        self.finish_rollout(batch)
        return metrics

    @torch.no_grad()
    def corrected(self, rows: RolloutRows, extras: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each transition's `sample`, its `log_ratio` now to then, and V-trace's `target` and `advantage`."""
        config = self.config
        value, log_prob = self._scores(rows, extras["sample"])
        log_ratio = log_prob - extras["log_prob"]
        reward, cont = self.rewards(rows.steps.reward), rows.steps.cont
        caps = {"max_rho": config.max_rho, "max_trace": config.max_trace}
        target, advantage = vtrace(
            reward, cont, value, rows.valid, log_ratio, config.gamma, config.gae_lambda, **caps
        )
        columns = rows.at_ends(
            {"sample": extras["sample"], "log_ratio": log_ratio, "target": target, "advantage": advantage}
        )
        if config.normalize_advantage:
            advantage = columns["advantage"]
            rho = columns["log_ratio"].exp().clamp(max=config.max_rho)
            # The mean is taken off under the weights. Without them it would pull towards the actor's policy.
            centred = advantage - rho * rows.mean(advantage) / rows.mean(rho).clamp(min=1e-8)
            columns["advantage"] = rows.standardized(centred, advantage)
        return columns

    def _scores(self, rows: RolloutRows, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's value and its decision's log-probability, `[T, N]`, in one pass through the encoder."""

        def score(obs: Tree, mask: Tensor | None, taken: Tensor) -> Tensor:
            params, value = self.network(self.inputs(obs))
            log_prob = self.distribution.log_prob(self.distribution.apply_mask(params, mask), taken)
            return torch.stack([value, log_prob], dim=1)

        # The decision on a row's observation lies in the next row.
        value, log_prob = rows.values(score, sample.roll(-1, dims=0).flatten(0, 1), width=(2,)).unbind(2)
        return value, log_prob.roll(1, dims=0)

    def optimize(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        params, losses = rows.run_epochs(self.plain_gradient_step, columns, 1, self.config.batch_size)
        return losses | self.policy_metrics(params, columns["log_ratio"])

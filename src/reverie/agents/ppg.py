"""Phasic policy gradient (Cobbe et al. 2021)."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from reverie.agents.base import OnPolicyConfig
from reverie.agents.modes import eval_mode
from reverie.agents.policy_gradient import PolicyGradient, PolicyGradientOptions
from reverie.agents.ppo import PPOConfig
from reverie.compile.control import needs_python
from reverie.core import tree
from reverie.core.devices import check_fits
from reverie.core.graphs import EAGER
from reverie.core.losses import clipped_surrogate
from reverie.core.options import option
from reverie.core.records import Metrics, Spec
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.layers import MLP, TrainingOnly
from reverie.nets.optim import Rate, build_adam
from reverie.storage.rollout import RolloutRows, minibatch_size, rows_at_once


class PPGConfig(PolicyGradientOptions, OnPolicyConfig):
    lr: Schedule = option("linear:2e-3:0")
    rollout_steps: int = option(256)
    batch_size: int = option(64)
    max_grad_norm: float | None = option(0.5)
    epochs: int = option(1, "The policy's passes over each rollout.", low=1, high=1000)
    clip: Schedule = PPOConfig.clip
    phase_rollouts: int = option(32, "Rollouts between two auxiliary phases.", low=1, high=10_000)
    auxiliary_epochs: int = option(6, "Passes over those rollouts in an auxiliary phase.", low=0, high=1000)
    clone_weight: float = option(
        1.0, "Weight of the divergence that holds the policy still meanwhile.", low=0
    )


class Kept(TrainingOnly):
    """The observations, masks and value targets of the rollouts since the last auxiliary phase."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.rollouts: list[dict[str, Tree]] = []

    def take_all(self) -> dict[str, Tree]:
        rollouts, self.rollouts = self.rollouts, []
        given = [rollout["mask"] for rollout in rollouts if rollout["mask"] is not None]
        for rollout in rollouts:
            if given and rollout["mask"] is None:
                rollout["mask"] = given[0].new_ones(len(rollout["target"]), given[0].shape[1])
        return tree.concatenate(*rollouts)

    def get_extra_state(self) -> Any:
        return self.rollouts

    def set_extra_state(self, state: Any) -> None:
        self.rollouts = [tree.clone(tree.to_device(rollout, self.device)) for rollout in state]


class PPG(PolicyGradient):
    """Phasic policy gradient, for every kind of action: now and then the actor also learns the values."""

    Config = PPGConfig
    config: PPGConfig
    weight_roles: ClassVar = {"critic": ("value_head",)}

    def __init__(self, spec: Spec, config: PPGConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.distribution.check_has_kl()
        self.clip = Rate(config.clip)
        self.value_head = MLP(self.network.actor.features, (), 1, output_gain=0.1)
        self.kept = Kept(spec.device)
        weights = [*self.network.parameters(), *self.distribution.parameters()]
        # One for each phase, since the sizes of their gradients differ.
        self.optimizer = build_adam(config, weights, eps=1e-5)
        self.auxiliary_optimizer = build_adam(config, self.parameters(), eps=1e-5)

    def optimize(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        needs_python("PPG keeps its rollouts in a list")
        config = self.config
        metrics = rows.run_epochs(self._update_minibatch, columns, config.epochs, config.batch_size)
        if config.auxiliary_epochs:
            self._keep(rows.without_repeats(rows.at_starts() | {"target": columns["target"]}))
        if len(self.kept.rollouts) >= config.phase_rollouts:
            metrics |= self._auxiliary_phase(self.kept.take_all())
        return metrics

    def _update_minibatch(self, minibatch: dict[str, Tree]) -> Metrics:
        params, value = self.network(self.inputs(minibatch["obs"]))
        params = self.distribution.apply_mask(params, minibatch["mask"])
        log_ratio = self.distribution.log_prob(params, minibatch["sample"]) - minibatch["log_prob"]
        policy_loss = clipped_surrogate(log_ratio, minibatch["advantage"], self.clip.value)
        value_loss = functional.mse_loss(value, minibatch["target"])
        self.optimizer.minimize(self.with_entropy_bonus(policy_loss + 0.5 * value_loss, params))
        losses = {"policy_loss": policy_loss.detach(), "value_loss": value_loss.detach()}
        return self.policy_metrics(params, log_ratio, self.clip.value) | losses

    def _keep(self, rollout: dict[str, Tree]) -> None:
        if not self.kept.rollouts:
            # Twice over, since they are joined for the auxiliary phase.
            size = 2 * self.config.phase_rollouts * sum(leaf.nbytes for leaf in tree.leaves(rollout))
            check_fits(size, self.spec.device, "An auxiliary phase", "Lower phase_rollouts or rollout_steps.")
        self.kept.rollouts.append(rollout)

    def _auxiliary_phase(self, kept: dict[str, Tree]) -> Metrics:
        config = self.config
        columns = {"target": kept.pop("target"), "before": self._describe_policy(kept)}
        rows = len(columns["target"])
        size = minibatch_size(rows, config.batch_size)
        # Each new shape would be recorded.
        graphs = self.graphs if size == config.batch_size else EAGER
        count = torch.tensor(rows, device=self.spec.device)
        for chosen in self.dealer.shuffled(count, rows, config.auxiliary_epochs, self.dealer.fit(size)):
            batch = self.dealer.seen(tree.take(kept, chosen)) | tree.take(columns, chosen)
            metrics = graphs.update(self._auxiliary_step, batch)
        return metrics

    def _auxiliary_step(self, batch: dict[str, Tree]) -> Metrics:
        distribution = self.distribution
        inputs = self.inputs(batch["obs"])
        params, features = self.network.policy_and_features(inputs)
        after = distribution.describe(distribution.apply_mask(params, batch["mask"]))
        drift = distribution.kl(batch["before"], after).mean()
        head_loss = functional.mse_loss(self.value_head(features).squeeze(1), batch["target"])
        critic_loss = functional.mse_loss(self.network.value(inputs), batch["target"])
        self.auxiliary_optimizer.minimize(0.5 * (head_loss + critic_loss) + self.config.clone_weight * drift)
        return {"auxiliary_value_loss": head_loss.detach(), "auxiliary_kl": drift.detach()}

    @torch.no_grad()
    def _describe_policy(self, table: dict[str, Tree]) -> Tree:
        described = []
        numbers = torch.arange(tree.count_rows(table), device=self.spec.device)
        with eval_mode(self):
            for rows in numbers.split(rows_at_once(table["obs"])):
                seen = self.dealer.seen(tree.take(table, rows))
                described.append(
                    self.distribution.describe(self.policy(self.inputs(seen["obs"]), seen["mask"]))
                )
        return tree.concatenate(*described)

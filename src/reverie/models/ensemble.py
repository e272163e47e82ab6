"""An ensemble of probabilistic networks (Chua et al. 2018), evaluated as one batched product."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from reverie.core import tree
from reverie.core.options import Options, option
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.models.base import Model
from reverie.models.observations import ObservationCoder
from reverie.nets.actions import ActionFeatures
from reverie.nets.layers import MLP
from reverie.nets.normalizers import Normalizer
from reverie.nets.optim import Adam

LOG_STD_RANGE = (-7.0, 1.0)
# The deviations only describe the errors. A small weight keeps them from bending the shared layers.
SPREAD_WEIGHT = 0.002


class EnsembleConfig(Options):
    members: int = option(5, "Networks in the ensemble.", low=1, high=64)
    hidden: tuple[int, ...] = option((64, 64), "Widths of each member's hidden layers.", low=1, high=8192)
    lr: Schedule = option(3e-3, "Learning rate.", low=0)
    batch_size: int = option(128, "Transitions for each member in each update.", low=1, high=2**20)
    fit_updates: int = option(200, "Updates in each fit.", low=1)


class Ensemble(Model):
    """Predicts a Gaussian change for Box leaves, the choices of other leaves, the reward and termination."""

    Config = EnsembleConfig
    config: EnsembleConfig

    def __init__(self, spec: Spec, config: EnsembleConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.observations = ObservationCoder(spec.observation_space, spec.frame_stack)
        self.actions = ActionFeatures(spec.action_space)
        numbers = self.observations.number_count
        inputs = self.observations.feature_count + self.actions.size
        self.input_scaler = Normalizer(inputs)
        self.target_scaler = Normalizer(numbers + 1)
        # Means of the change and the reward; log deviations of the change; the logit of going on; choices.
        self.output_sizes = [numbers + 1, numbers, 1, self.observations.logit_count]
        outputs = sum(self.output_sizes)
        self.network = MLP(
            inputs, config.hidden, outputs, activation="silu", output_gain=0.1, members=config.members
        )
        self.optimizer = Adam(self.network.parameters(), config.lr, max_grad_norm=10.0)

    def fit(self, data: Transitions) -> Metrics:
        """The next state is fitted where the episode went on, as it is only used there.

        Otherwise a survivor could be handed a terminal state, and the risk of ending would count twice.
        """
        inputs = self._inputs(data.obs, data.action)
        before = self.observations.numbers(data.obs, inputs)
        after = self.observations.numbers(data.next_obs, inputs)
        targets = torch.cat([torch.where(data.cont > 0, after - before, 0.0), data.reward], dim=1)
        self.input_scaler.fit(inputs)
        self.target_scaler.fit(targets)
        columns = {
            "inputs": self.input_scaler(inputs),
            "targets": (targets - self.target_scaler.mean) * self.target_scaler.scale,
            "cont": data.cont.squeeze(1),
            "next_obs": data.next_obs if self.observations.logit_count else None,
        }
        for _ in range(self.config.fit_updates):
            rows = torch.randint(
                len(inputs), (self.config.members * self.config.batch_size,), device=inputs.device
            )
            loss, error = self._loss(**tree.take(columns, rows))
            self.optimizer.minimize(loss)
        return {"model_loss": loss.detach(), "model_error": error.detach()}

    def _loss(self, inputs: Tensor, targets: Tensor, cont: Tensor, next_obs: Tree) -> tuple[Tensor, Tensor]:
        means, log_std, going, logits = self._outputs(inputs.unflatten(0, (self.config.members, -1)))
        errors = (means - targets).square()
        change_errors, reward_error = errors[:, :-1], errors[:, -1]
        spread = log_std + 0.5 * change_errors.detach() * (-2 * log_std).exp()
        state_error = change_errors.sum(1)
        if next_obs is not None:
            state_error = state_error - self.observations.choice_log_prob(logits, next_obs)
        error = (torch.where(cont > 0, state_error, 0.0) + reward_error).mean()
        spread_loss = torch.where(cont > 0, spread.sum(1), 0.0).mean()
        ending = functional.binary_cross_entropy_with_logits(going.squeeze(1), cont)
        return error + SPREAD_WEIGHT * spread_loss + ending, error

    def predict(self, state: Tree, action: Tree) -> Prediction:
        """Each row is answered by one member, picked at random."""
        inputs = self.input_scaler(self._inputs(state, action))
        members = self.config.members
        seats = torch.randperm(members * math.ceil(len(inputs) / members), device=inputs.device)
        dealt = inputs.index_select(0, seats % len(inputs)).unflatten(0, (members, -1))
        means, log_std, going, logits = tree.take(self._outputs(dealt), seats.argsort()[: len(inputs)])
        noise = functional.pad(torch.randn_like(log_std) * log_std.exp(), (0, 1))
        outcome = self.target_scaler.mean + (means + noise) * self.target_scaler.variance.sqrt()
        numbers = self.observations.numbers(state, inputs) + outcome[:, :-1]
        following = self.observations.assemble(numbers, logits, state)
        return Prediction(state=following, reward=outcome[:, -1], cont=going.squeeze(1).sigmoid())

    def _inputs(self, obs: Tree, action: Tree) -> Tensor:
        return torch.cat([self.observations.features(obs), self.actions(action)], dim=1)

    def _outputs(self, inputs: Tensor) -> tuple[Tensor, ...]:
        means, spread, going, logits = self.network(inputs).flatten(0, 1).split(self.output_sizes, dim=1)
        low, high = LOG_STD_RANGE
        # An untrained member is unsure, and expects episodes to go on.
        return means, low + (high - low) * (spread + 2).sigmoid(), going + 3, logits

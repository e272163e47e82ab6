"""An ensemble of probabilistic networks (Chua et al. 2018), evaluated as one batched product."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from reverie.compile.control import pick, repeat
from reverie.core import tree
from reverie.core.errors import ReverieError
from reverie.core.graphs import Capturing
from reverie.core.options import Options, option
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.models.base import block_noise
from reverie.models.states import VectorModel
from reverie.models.trend import MOST_INPUTS, Trend, residuals
from reverie.models.validation import EarlyStopping, row_lists, split, unmatched
from reverie.nets.layers import MLP
from reverie.nets.normalizers import Scaler
from reverie.nets.optim import Adam

# A predicted log standard deviation lies within this distance of the log of the typical error.
LOG_STD_LIMIT = 4.0
# The negative log-likelihood trains only the variances. A small weight spares the shared layers.
NLL_WEIGHT = 0.002
# Squared errors below this fraction of a target's variance no longer count as progress.
ERROR_FLOOR = 1e-4
VALIDATE_EVERY = 50
MOST_VALIDATION_ROWS = 2000
MOST_GATHERED_NUMBERS = 2**22
# Added to the logit of continuing: a little if episodes can terminate, and enough for certainty if none has.
CONT_BIAS, NEVER_ENDS = 3.0, 50.0
TREND_RIDGE = 1e-6
# The trend is used for a target if its validation residuals have at most this fraction of the variance.
MOST_RESIDUAL = 0.5
# Residuals are scaled as if they had at least this fraction, so that no time goes into fitting rounding.
LEAST_RESIDUAL = 1e-6
# A dimension is noise if this fraction of its variance is unexplained, on at least so many validation rows.
NOISE_FRACTION, FEWEST_ROWS_FOR_NOISE = 0.85, 20
# And if wrong actions make its error no more than this many times as large.
MOST_ERROR_RATIO = 1.5
Columns = dict[str, Tensor]


class EnsembleConfig(Options):
    members: int = option(5, "Networks in the ensemble.", low=1, high=64)
    elites: int | None = option(None, "The best members, which alone predict; by default 60%.", low=1)
    probabilistic: bool = option(True, "Predict the variance of each state change, as well as its mean.")
    bootstrap: bool = option(True, "Train each member on its own bootstrap sample of the data.")
    trend: bool = option(
        True,
        "Fit linear dynamics and a quadratic reward first, and learn their residuals. Up to 64 inputs.",
    )
    hidden: tuple[int, ...] = option((64, 64), "Widths of each member's hidden layers.", low=1, high=8192)
    lr: Schedule = option(5e-3, "Learning rate.", low=0)
    weight_decay: float = option(0.01, "Decoupled weight decay.", low=0)
    batch_size: int = option(64, "Transitions for each member in each update.", low=1, high=2**20)
    fit_updates: int = option(500, "The most gradient steps in a fit.", low=1)
    held_out: float = option(0.1, "Fraction of the transitions in the validation set.", low=0, high=0.5)
    patience: int = option(2, "Early stopping: validations without a gain, 50 updates apart.", low=1)

    def check(self) -> None:
        if self.elites is not None and self.elites > self.members:
            raise ReverieError(f"elites is {self.elites}, but there are only {self.members} members.")


class Ensemble(VectorModel, Capturing):
    """Predicts a Gaussian change for Box leaves, a categorical for the others, the reward and termination."""

    Config = EnsembleConfig
    config: EnsembleConfig
    name = "ensemble"

    def __init__(self, spec: Spec, config: EnsembleConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.members = config.elites or math.ceil(0.6 * config.members)
        numbers = self.states.number_count
        self.input_scaler = Scaler(self.input_size)
        self.target_scaler = Scaler(numbers + 1)
        has_trend = config.trend and self.input_size <= MOST_INPUTS
        self.trend = Trend(self.input_size, numbers, TREND_RIDGE) if has_trend else None
        self.deviation = nn.Buffer(torch.zeros(numbers + 1))
        """The standard deviation of each target."""
        self.typical_error = nn.Buffer(torch.ones(numbers))
        """Each scaled change's RMSE. Predicted standard deviations are relative to it, so they start well."""
        self.going_bias = nn.Buffer(torch.tensor(NEVER_ENDS))
        # Means of the change and reward; the change's log std; logits of continuing and of discrete leaves.
        self.output_sizes = [numbers + 1, numbers * config.probabilistic, 1, self.states.logit_count]
        self.network = self._build_stack(config.members)
        self.elites = self._build_stack(self.members).requires_grad_(False)
        self.optimizer = Adam(
            self.network.parameters(), config.lr, max_grad_norm=10.0, weight_decay=config.weight_decay
        )
        self._stopping: EarlyStopping | None = None

    def _build_stack(self, members: int) -> MLP:
        sizes = (self.input_size, self.config.hidden, sum(self.output_sizes))
        return MLP(*sizes, activation="silu", output_gain=0.1, members=members)

    def predict(self, state: Tensor, action: Tree) -> Prediction:
        """Each row is answered by one of the elites, picked at random."""
        rows = len(state)
        order = torch.randperm(self.members * math.ceil(rows / self.members), device=state.device)
        prediction = self.predict_members(*tree.take((state, action), order % rows), draws=len(order))
        return tree.take(prediction, order.argsort()[:rows])

    def predict_members(self, state: Tensor, action: Tree, draws: int = 0) -> Prediction:
        inputs = self.input_scaler(self.inputs(state, action))
        outputs = self.elites(inputs.view(self.members, -1, self.input_size)).flatten(0, 1)
        means, raw_std, cont_logit, logits = outputs.split_with_sizes(self.output_sizes, dim=1)
        outcome = torch.addcmul(self.target_scaler.mean, means, self.deviation)
        if self.trend is not None:
            outcome = outcome + self.trend(inputs)
        change = outcome[:, :-1]
        if draws and self.config.probabilistic:
            noise = block_noise(change, draws) * (self.deviation[:-1] * self.typical_error)
            change = torch.addcmul(change, noise, _log_std(raw_std).exp())
        next_state = self.states.step(state, change, logits, draws if self.config.probabilistic else 0)
        return Prediction(
            state=next_state, reward=outcome[:, -1], cont=(cont_logit[:, 0] + self.going_bias).sigmoid()
        )

    def split(self, data: Transitions) -> tuple[Tensor, Tensor]:
        """Which rows are the validation set, and `[members, rows]` counts of each in a member's data."""
        config = self.config
        rows = torch.cat(self.examples(data), dim=1)
        bootstrap = config.bootstrap and config.members > 1
        held_out, counts = split(rows, config.held_out, config.members, bootstrap)
        # The only reward or termination so far must not be kept from the members.
        rare = unmatched(data.reward[:, 0], held_out) | unmatched(data.cont[:, 0], held_out)
        return held_out & ~rare, counts + rare

    def fit(self, data: Transitions) -> Metrics:
        held_out, counts = self.split(data)
        if held_out.all():
            return {}
        columns = self._scaled_columns(data, ~held_out)
        rows = (held_out if held_out.any() else ~held_out).nonzero().squeeze(1)
        rows = rows[:: math.ceil(len(rows) / MOST_VALIDATION_ROWS)]
        stopping, metrics = self._train(columns, counts, tree.take(columns, rows.repeat(len(counts))))
        stopping.restore_best()
        chosen = stopping.scores.argsort()[: self.members]
        self.elites.load_state_dict(tree.take(dict(self.network.state_dict()), chosen))
        if self.trend is not None:
            self._predict_mean_of_noise(self.trend, data, held_out)
        return metrics

    @torch.no_grad()
    def _predict_mean_of_noise(self, trend: Trend, data: Transitions, held_out: Tensor) -> None:
        """A dimension that is drawn anew in each step, as a cue or a demand is, is predicted by its mean.

        The networks fit a little of such noise, and a planner would then steer by it.
        """
        numbers = self.states.number_count
        continued = self.next_states_to_fit(data)
        rows = (held_out & continued).nonzero().squeeze(1)[:MOST_VALIDATION_ROWS]
        if len(rows) < FEWEST_ROWS_FOR_NOISE:
            return
        next_state = self.encode(data.next_obs)[:, :numbers]
        mean = next_state[continued].mean(0)
        state, action = tree.take((self.encode(data.obs), data.action), rows)

        def error_with(actions: Tree) -> Tensor:
            predicted = self.predict_members(*tree.tile((state, actions), self.members)).state[:, :numbers]
            return (predicted.unflatten(0, (self.members, -1)) - next_state[rows]).square().mean((0, 1))

        variance = (next_state[rows] - mean).square().mean(0)
        error = error_with(action)
        # Under tight control a plant's state looks like noise too, but other actions would not leave it so.
        with_other_actions = error_with(tree.map_leaves(lambda leaf: leaf.roll(1, 0), action))
        is_unexplained = (error >= NOISE_FRACTION * variance) & (variance > 0)
        is_noise = is_unexplained & (with_other_actions <= MOST_ERROR_RATIO * error)
        for column in is_noise.nonzero().flatten().tolist():
            scaler = self.input_scaler
            trend.linear[:, column] = 0.0
            trend.linear[column, column] = -1 / scaler.scale[column]
            trend.linear[-1, column] = mean[column] - scaler.mean[column]
            self.target_scaler.mean[column] = 0.0
            for name in self.elites.layers[-1]:
                self.elites.get_parameter(name)[..., column] = 0.0

    def _scaled_columns(self, data: Transitions, training: Tensor) -> Columns:
        inputs, targets = self.examples(data)
        self.input_scaler.fit(inputs[training])
        # Once control is good, the first wild steps lie far out. Clipped, they would bend the trend.
        self.input_scaler.cover(inputs)
        inputs = self.input_scaler(inputs)
        least_variance = LEAST_RESIDUAL * targets[training].var(0, correction=0)
        continued = self.next_states_to_fit(data)
        if self.trend is not None:
            targets = _detrended(self.trend, inputs, targets, continued, training)
        self.target_scaler.fit(targets[training])
        self.deviation.copy_(self.target_scaler.variance.maximum(least_variance).sqrt())
        self.going_bias.fill_(CONT_BIAS if (data.cont < 1).any() else NEVER_ENDS)
        centred = targets - self.target_scaler.mean
        return {
            "inputs": inputs,
            "targets": centred / torch.where(self.deviation > 0, self.deviation, 1.0),
            "cont": data.cont,
            "continued": continued.unsqueeze(1),
            "choices": self.encode(data.next_obs)[:, self.states.number_count :],
        }

    def _train(self, columns: Columns, counts: Tensor, validation: Columns) -> tuple[EarlyStopping, Metrics]:
        config = self.config
        if self._stopping is None or self._stopping.scores.device != counts.device:
            self._stopping = EarlyStopping(self.network, config.patience)
        stopping = self._stopping
        stopping.restart()
        numbers = config.members * config.batch_size * sum(column[0].numel() for column in columns.values())
        errors = self._validate(self.network, validation)
        pool, sizes = row_lists(counts)
        done = 0
        while done < config.fit_updates:
            updates = min(VALIDATE_EVERY, config.fit_updates - done)
            # Targets that are already close count for more, so that a noisy one does not drown them.
            weights = (errors.mean(0) + ERROR_FLOOR).rsqrt()
            regressed = weights[: self.output_sizes[0]]
            if self.states.has_past:
                regressed = torch.cat([regressed[:-1][self.states.is_new], regressed[-1:]])
            weights = weights / regressed.mean()
            drawn = pool.gather(
                1, (torch.rand(len(pool), updates * config.batch_size, device=pool.device) * sizes).long()
            )
            each_update = drawn.unflatten(1, (updates, -1)).transpose(0, 1).flatten(1)
            # The data grows from fit to fit. Minibatches that are gathered first keep their shape.
            for rows in each_update.split(max(MOST_GATHERED_NUMBERS // numbers, 1)):
                minibatches = {name: column[rows] for name, column in columns.items()}
                loss = self.graphs.loop(self._gradient_steps, minibatches, weights)
            done += updates
            errors = self._validate(stopping.average, validation)
            if stopping.should_stop((errors + ERROR_FLOOR).log().mean(1)):
                break
        return stopping, {"model_loss": loss, "model_updates": done}

    def _gradient_steps(self, minibatches: Columns, weights: Tensor) -> Tensor:
        assert self._stopping is not None
        for number in repeat(len(minibatches["inputs"])):
            minibatch = {name: pick(column, number) for name, column in minibatches.items()}
            loss = self.graphs.update(self._step, minibatch, weights)
            self._stopping.update_average()
        return loss

    def _step(self, minibatch: Columns, weights: Tensor) -> Tensor:
        errors, nll = self._errors(self.network, **minibatch)
        loss = torch.add(errors.mean(0) @ weights, nll, alpha=NLL_WEIGHT)
        self.optimizer.minimize(loss)
        return loss.detach()

    @torch.no_grad()
    def _validate(self, network: MLP, validation: Columns) -> Tensor:
        errors, _ = self._errors(network, **validation)
        self.typical_error.copy_((errors[:, : self.states.number_count].mean(0) + 1e-8).sqrt())
        return errors

    def _errors(
        self, network: MLP, inputs: Tensor, targets: Tensor, cont: Tensor, continued: Tensor, choices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`[members, targets]` mean losses (changes, reward, termination, discrete), and the Gaussian NLL."""
        members = self.config.members
        outputs = network(inputs.view(members, -1, self.input_size)).flatten(0, 1)
        means, raw_std, cont_logit, logits = outputs.split_with_sizes(self.output_sizes, dim=1)
        squares = (means - targets).square()
        is_learned = continued & self.states.is_new if self.states.has_past else continued
        change_errors = torch.where(is_learned, squares[:, :-1], 0.0)
        cont_logit = cont_logit + self.going_bias
        end_loss = functional.binary_cross_entropy_with_logits(cont_logit, cont, reduction="none")
        errors = [change_errors, squares[:, -1:], end_loss]
        if self.states.choices:
            cross_entropy = -self.states.choices.log_prob(logits, choices)
            errors.append(torch.where(continued, cross_entropy.unsqueeze(1), 0.0))
        nll = raw_std.new_zeros(())
        if self.config.probabilistic:
            log_std = _log_std(raw_std)
            relative = change_errors.detach() / self.typical_error.square()
            row_nll = torch.addcmul(log_std, relative, (-2 * log_std).exp(), value=0.5)
            nll = torch.where(is_learned, row_nll, 0.0).sum() / len(row_nll)
        return torch.cat(errors, dim=1).unflatten(0, (members, -1)).mean(1), nll


def _detrended(trend: Trend, inputs: Tensor, targets: Tensor, continued: Tensor, training: Tensor) -> Tensor:
    trend.fit(inputs[training], targets[training], continued[training])
    residual = residuals(targets, trend(inputs), continued)
    # With no row held out this is NaN, and so no trend is kept.
    explained = residual[~training].square().mean(0) < MOST_RESIDUAL * targets.var(0, correction=0)
    trend.keep(explained)
    return torch.where(explained, residual, targets)


def _log_std(raw_std: Tensor) -> Tensor:
    return LOG_STD_LIMIT * (raw_std / LOG_STD_LIMIT).tanh()


class MLPConfig(EnsembleConfig):
    members: int = option(1)
    probabilistic: bool = option(False)
    batch_size: int = option(128)


class DeterministicMLP(Ensemble):
    """One network that predicts the mean change, and the mode of discrete leaves."""

    Config = MLPConfig
    name = "mlp"

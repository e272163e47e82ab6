"""Any model, with what Reverie adds to all of them: supplied functions, a divergence guard and starts."""

from collections.abc import Callable
from dataclasses import replace

import gymnasium
import torch
from torch import Tensor, nn

from reverie.core import action_history, spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.parts import Part
from reverie.core.records import Metrics, Prediction, Spec, Step, Transitions
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.models.base import Model
from reverie.models.standalone import ModelAsGymnasium, StandaloneEnv
from reverie.models.supplied import Disagreements, Supplied
from reverie.nets.actions import PastActions

DEFAULT_HORIZON = 1000
ARGUMENTS = "obs, action, next_obs"
PROBED_ROWS = 7
KEPT_STARTS = 128


class EnvShape(Options):
    num_envs: int = option(1, "Parallel copies (slots).", low=1, high=2**20)
    horizon: int = option(DEFAULT_HORIZON, "Steps after which an episode is truncated.", low=1)


class WorldModel(Model):
    """What planners and imagination use, and what `load_model` returns. `model` is the model itself."""

    def __init__(
        self, spec: Spec, model: Model, reward_fn: Part, termination_fn: Part, margin: float
    ) -> None:
        super().__init__(spec)
        self.model = model
        self.members = model.members
        self.episode_limit = spec.max_episode_steps
        self._reward = None if reward_fn.source is None else Supplied(reward_fn, ARGUMENTS)
        self._termination = None if termination_fn.source is None else Supplied(termination_fn, ARGUMENTS)
        functions = {"reward": self._reward, "termination": self._termination}
        supplied = frozenset(name for name, given in functions.items() if given)
        # A model may hand its work to another, as `Known` does, and that one must know too.
        for part in self.modules():
            if isinstance(part, Model):
                part._supplied = supplied
        shifts = (spec.frame_stack > 1 or spec.action_history) and model.holds_observations
        self._past = PastActions(spec.action_space, spec.action_history) if shifts else None
        self.is_fitted = False
        self._disagreements = Disagreements()
        self.state_extent = DataBounds(self._probe(), margin)
        self.reward_extent = DataBounds(1, margin)
        self.starts = EpisodeStarts(spec)
        self.forfeit = nn.Buffer(torch.zeros(()))
        """The reward of a step that diverged: the lowest real reward, but at most 0."""

    def fit(self, data: Transitions) -> Metrics:
        metrics = dict(self.model.fit(data) or {})
        self.is_fitted = True
        with torch.no_grad():
            next_obs = tree.select(self.next_states_to_fit(data), data.next_obs, data.obs)
            states = [tree.flatten_rows(self.encode(obs)) for obs in (data.obs, next_obs)]
            self.state_extent.fit(torch.cat(states))
            self.reward_extent.fit(data.reward)
            self.forfeit.copy_(data.reward.min().clamp(max=0))
            return metrics | self._compare_supplied(data)

    def predict(self, state: Tree, action: Tree) -> Prediction:
        return self._completed(state, action, self.model.predict(state, action))

    def predict_members(self, state: Tree, action: Tree, draws: int = 0) -> Prediction:
        return self._completed(state, action, self.model.predict_members(state, action, draws))

    def encode(self, obs: Tree) -> Tree:
        return self.model.encode(obs)

    def decode(self, state: Tree) -> Tree:
        return self.model.decode(state)

    def plausible(self, prediction: Prediction) -> Tensor:
        """Finite and, as far as it was learned, not far outside the real data."""
        plausible = self.model.plausible(prediction)
        if not self.model.exact:
            # Nothing follows a terminal state, so it may lie anywhere.
            near = self.state_extent.contains(tree.flatten_rows(prediction.state))
            plausible = plausible & (near | (prediction.cont == 0))
        if "reward" in self.learned_outcomes():
            plausible = plausible & self.reward_extent.contains(prediction.reward.unsqueeze(1))
        return plausible

    def learned_outcomes(self) -> set[str]:
        return self.model.learned_outcomes() - self._supplied

    def as_env(
        self, num_envs: int = 1, horizon: int | None = None, starts: Callable[[int], Tree] | None = None
    ) -> StandaloneEnv:
        """An `Env` whose episodes start as real ones did, or from the observations of `starts(n)`.

        `horizon` is the real env's time limit by default, or 1,000 if it has none.
        """
        horizon = self.episode_limit or DEFAULT_HORIZON if horizon is None else horizon
        shape = EnvShape(num_envs=num_envs, horizon=horizon)
        return StandaloneEnv(self, starts or self.starts.sample, shape.horizon, shape.num_envs, self.forfeit)

    def as_gymnasium(
        self, horizon: int | None = None, starts: Callable[[int], Tree] | None = None
    ) -> gymnasium.Env:
        """As `as_env`, for other libraries."""
        return ModelAsGymnasium(self.as_env(1, horizon, starts))

    def _completed(self, state: Tree, action: Tree, prediction: Prediction) -> Prediction:
        if self._past is not None:
            prediction = replace(prediction, state=self._with_known_past(state, action, prediction.state))
        return self._with_supplied(state, action, prediction)

    def _with_known_past(self, state: Tree, action: Tree, predicted: Tree) -> Tree:
        """Only the newest frame is a prediction. Older frames and past actions shift as the env's do."""
        assert self._past is not None
        before, history = action_history.split(self.spec, self.decode(state))
        after, _ = action_history.split(self.spec, self.decode(predicted))
        if self.spec.frame_stack > 1:
            after = tree.map_leaves(lambda old, new: torch.cat([old[:, 1:], new[:, -1:]], 1), before, after)
        if history is not None:
            history = self._past.pushed(history, action)
        return self.encode(action_history.join(self.spec, after, history))

    def _with_supplied(self, state: Tree, action: Tree, prediction: Prediction) -> Prediction:
        if self._reward is None and self._termination is None:
            return prediction
        transition = (self.decode(state), action, self.decode(prediction.state))
        if self._reward is not None:
            reward = self._reward.column(self._reward(*transition), prediction.reward)
            prediction = replace(prediction, reward=reward)
        if self._termination is not None:
            ended = self._termination.column(self._termination(*transition), prediction.cont)
            prediction = replace(prediction, cont=1 - ended)
        return prediction

    def _compare_supplied(self, data: Transitions) -> Metrics:
        metrics: Metrics = {}
        checks = {"reward": (self._reward, data.reward), "termination": (self._termination, 1 - data.cont)}
        for name, (supplied, real) in checks.items():
            if supplied is not None:
                given = supplied.column(supplied(data.obs, data.action, data.next_obs), real)
                metrics[f"{name}_mismatch"] = self._disagreements.fraction(supplied.label, given, real)
        return metrics

    @torch.no_grad()
    def _probe(self) -> int:
        """Refuse a model or function of the wrong shapes before any real step. Returns the state's size."""
        cpu = torch.device("cpu")
        rows = PROBED_ROWS * self.members
        obs = spaces.blank(self.spec.observation_space, rows, cpu)
        with forked(cpu):
            state = self.encode(obs)
            action = spaces.blank(self.spec.action_space, rows, cpu)
            prediction = self.model.eval().predict(state, action)
            name = type(self.model).__name__
            if not isinstance(prediction, Prediction):
                raise ReverieError(f"{name}.predict must return a Prediction, not {prediction!r:.60}.")
            column = torch.zeros(rows)
            expected = {"state": state, "reward": column, "cont": column, "decoded state": obs}
            found = vars(prediction) | {"decoded state": self.decode(prediction.state)}
            for field, like in expected.items():
                if _shapes(found[field]) != _shapes(like):
                    raise ReverieError(
                        f"For {rows} rows, {name} predicts a {field} of the shape {_shapes(found[field])}, "
                        f"not {_shapes(like)}."
                    )
            self._with_supplied(state, action, prediction)
        return tree.flatten_rows(state).shape[1]


def _shapes(values: Tree) -> object:
    if isinstance(values, dict):
        return {key: _shapes(value) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(map(_shapes, values))
    return list(values.shape) if isinstance(values, Tensor) else type(values).__name__


class DataBounds(nn.Module):
    """Beyond these a rollout has diverged: each column's range, and `margin` times as much on each side."""

    def __init__(self, size: int, margin: float) -> None:
        super().__init__()
        self.margin = margin
        self.low = nn.Buffer(torch.full((size,), -torch.finfo().max))
        self.high = nn.Buffer(torch.full((size,), torch.finfo().max))
        self.deviation = nn.Buffer(torch.ones(size))
        """The standard deviation, or 1 for a column that has not varied."""

    def fit(self, rows: Tensor) -> None:
        """A column that has not varied says nothing about its scale, so it stays unbounded."""
        low, high = rows.aminmax(dim=0)
        varies = high > low
        slack = self.margin * (high - low)
        self.low.copy_(torch.where(varies, low - slack, -torch.finfo().max))
        self.high.copy_(torch.where(varies, high + slack, torch.finfo().max))
        self.deviation.copy_(torch.where(varies, rows.std(0, correction=0), 1.0))

    def contains(self, rows: Tensor) -> Tensor:
        """NaN and infinity lie outside any bounds."""
        return ((rows >= self.low) & (rows <= self.high)).all(1)


class EpisodeStarts(nn.Module):
    """The first observations of recent real episodes. A saved model starts its own episodes from them."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.paths = [path for path, _ in spaces.leaves(spec.observation_space)]
        blank = spaces.blank(spec.observation_space, KEPT_STARTS, torch.device("cpu"))
        for index, path in enumerate(self.paths):
            self.register_buffer(f"leaf{index}", spaces.at(blank, path))
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def observe(self, steps: Step) -> None:
        """Take in `[T, N]` steps."""
        ranks = (steps.first & steps.ready).flatten().cumsum(0)
        self.count.add_(ranks[-1])
        # For each place of the ring: how many starts have come after the one that belongs there.
        age = (self.count - 1 - torch.arange(KEPT_STARTS, device=ranks.device)) % KEPT_STARTS
        rows = torch.searchsorted(ranks, ranks[-1] - age)
        for index, path in enumerate(self.paths):
            held = self.get_buffer(f"leaf{index}")
            new = spaces.at(steps.obs, path).flatten(0, 1).index_select(0, rows)
            held.copy_(tree.select(age < ranks[-1], new, held))

    def sample(self, n: int) -> Tree:
        leaves = [self.get_buffer(f"leaf{index}") for index in range(len(self.paths))]
        rows = torch.randint(int(self.count.clamp(1, KEPT_STARTS)), (n,), device=self.count.device)
        return tree.take(spaces.assemble(self.paths, leaves), rows)

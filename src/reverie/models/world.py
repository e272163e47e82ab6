"""Any model, with what Reverie adds to all of them: supplied functions, a divergence guard and starts."""

from collections.abc import Callable
from dataclasses import replace

import gymnasium
import torch
from torch import Tensor

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.parts import Part
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.models.base import Model
from reverie.models.extent import Extent
from reverie.models.gymnasium_env import ModelAsGymnasium
from reverie.models.standalone import StandaloneEnv
from reverie.models.starts import EpisodeStarts
from reverie.models.supplied import Disagreements, Supplied

DEFAULT_HORIZON = 1000
ARGUMENTS = "obs, action, next_obs"
PROBED_ROWS = 7


class EnvShape(Options):
    num_envs: int = option(1, "Slots.", low=1, high=2**20)
    horizon: int = option(DEFAULT_HORIZON, "Decisions after which an episode is truncated.", low=1)


class WorldModel(Model):
    """What planners and imagination use, and what `load_model` returns. `model` is the model itself."""

    forfeit: Tensor
    """The reward of a step that diverged: the worst real one, or 0 if that is less."""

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
        self.is_fitted = False
        self._disagreements = Disagreements()
        self.state_extent = Extent(self._probe(), margin)
        self.reward_extent = Extent(1, margin)
        self.starts = EpisodeStarts(spec)
        self.register_buffer("forfeit", torch.zeros(()))

    def fit(self, data: Transitions) -> Metrics:
        metrics = dict(self.model.fit(data) or {})
        self.is_fitted = True
        with torch.no_grad():
            following = tree.select(self.next_states_to_fit(data), data.next_obs, data.obs)
            states = [tree.flatten_rows(self.encode(obs)) for obs in (data.obs, following)]
            self.state_extent.fit(torch.cat(states))
            self.reward_extent.fit(data.reward)
            self.forfeit.copy_(data.reward.min().clamp(max=0))
            return metrics | self._compare_supplied(data)

    def predict(self, state: Tree, action: Tree) -> Prediction:
        return self._with_supplied(state, action, self.model.predict(state, action))

    def predict_members(self, state: Tree, action: Tree, draws: int = 0) -> Prediction:
        return self._with_supplied(state, action, self.model.predict_members(state, action, draws))

    def encode(self, obs: Tree) -> Tree:
        return self.model.encode(obs)

    def decode(self, state: Tree) -> Tree:
        return self.model.decode(state)

    def plausible(self, prediction: Prediction) -> Tensor:
        """Finite and, as far as it was learned, not far outside the real data."""
        sound = self.model.plausible(prediction)
        if not self.model.exact:
            # Nothing follows a terminal state, so it may lie anywhere.
            near = self.state_extent.holds(tree.flatten_rows(prediction.state))
            sound = sound & (near | (prediction.cont == 0))
        if "reward" in self.learned_outcomes():
            sound = sound & self.reward_extent.holds(prediction.reward.unsqueeze(1))
        return sound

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
                metrics[f"{name}_mismatch"] = self._disagreements.share(supplied.label, given, real)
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

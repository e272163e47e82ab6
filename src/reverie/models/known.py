"""Dynamics that are given: a user's function, or the formulas of a native env."""

import inspect
from typing import Any

import torch
from torch import Tensor

from reverie.core import action_history, tree
from reverie.core.errors import ReverieError
from reverie.core.options import Options
from reverie.core.parts import Part, part
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.tree import Tree
from reverie.envs.control_tasks import TASKS, Task
from reverie.models.base import Model
from reverie.models.outcomes import LearnedReward, LearnedTermination
from reverie.models.states import StateCoder
from reverie.models.supplied import Disagreements, Supplied
from reverie.nets.actions import ActionFeatures

DYNAMICS = {"auto": None} | {name.lower(): task for name, task in TASKS.items()}


class KnownConfig(Options):
    dynamics: Part = part(
        "auto", DYNAMICS, "A function of (obs, action) that gives the next obs, or a native env's id."
    )


class Known(Model):
    """With a native env, all is known. With a function, reward and termination are learned."""

    Config = KnownConfig
    config: KnownConfig
    exact = True

    def __init__(self, spec: Spec, config: KnownConfig | None = None) -> None:
        super().__init__(spec, config)
        if self.config.dynamics.source is None:
            if spec.task is None:
                raise ReverieError(
                    "The model 'known' needs model.dynamics: a function of (obs, action) that gives the "
                    f"next obs. With no env_kwargs, these native envs bring their own: {', '.join(TASKS)}."
                )
            self.config = self.config.replace(dynamics=spec.task)
        choice = self.config.dynamics
        native = inspect.isclass(choice.source) and issubclass(choice.source, Task)
        self.rules: Any = NativeRules(spec, choice) if native else FunctionRules(spec, choice)
        self._disagreements = Disagreements()

    @property
    def holds_observations(self) -> bool:
        return self.rules.holds_observations

    def fit(self, data: Transitions) -> Metrics:
        self.rules.fit(data)
        went_on = tree.take(data, (data.cont[:, 0] > 0).nonzero().squeeze(1))
        if not len(went_on.cont):
            return {}
        with torch.no_grad():
            following = self.decode(self.predict(self.encode(went_on.obs), went_on.action).state)
        label = f"The dynamics {self.config.dynamics.name}"
        compared = (action_history.split(self.spec, each)[0] for each in (following, went_on.next_obs))
        return {"dynamics_mismatch": self._disagreements.fraction(label, *compared)}

    def predict(self, state: Tree, action: Tree) -> Prediction:
        return self.rules.predict(state, action)

    def encode(self, obs: Tree) -> Tree:
        return self.rules.encode(obs)

    def decode(self, state: Tree) -> Tree:
        return self.rules.decode(state)

    def learned_outcomes(self) -> set[str]:
        return self.rules.learned_outcomes()


class NativeRules(Model):
    """Its state is the task's own, such as an angle in place of its cosine and sine."""

    def __init__(self, spec: Spec, choice: Part) -> None:
        super().__init__(spec)
        self._task: Task = choice.source()
        task = self._task
        if spec.action_history or spec.frame_stack > 1:
            raise ReverieError(
                f"The dynamics {choice.name} see the whole state, and take no frame_stack or action_history."
            )
        has_same_shape = task.observation_space.shape == spec.observation_space.shape
        if not has_same_shape or task.action_space != spec.action_space:
            raise ReverieError(
                f"The dynamics {choice.name} go from {task.observation_space} and {task.action_space}, "
                f"but the env has {spec.observation_space} and {spec.action_space}."
            )

    def fit(self, data: Transitions) -> Metrics:
        return {}

    def predict(self, state: Tensor, action: Tensor) -> Prediction:
        moved, reward, terminal = self._task.advance(list(state.unbind(1)), action.reshape(-1).float())
        return Prediction(state=torch.stack(moved, dim=1), reward=reward, cont=(~terminal).float())

    def encode(self, obs: Tensor) -> Tensor:
        return torch.stack(self._task.recover(list(obs.unbind(1))), dim=1)

    def decode(self, state: Tensor) -> Tensor:
        return torch.stack(self._task.observe(list(state.unbind(1))), dim=1)

    def learned_outcomes(self) -> set[str]:
        return set()


class FunctionRules(Model):
    def __init__(self, spec: Spec, choice: Part) -> None:
        super().__init__(spec)
        self._dynamics = Supplied(choice, "obs, action")
        self.states = StateCoder(spec, "known")
        self.actions = ActionFeatures(spec.action_space)
        features = 2 * self.states.size + self.actions.size
        self.reward = LearnedReward(features)
        self.ending = LearnedTermination(features)

    def fit(self, data: Transitions) -> Metrics:
        # The function's own next observations, since those are what `predict` will show them.
        with torch.no_grad():
            features = self._features(data.obs, data.action, self._following(data.obs, data.action))
        if "reward" not in self._supplied:
            self.reward.fit(features.nan_to_num(), data.reward[:, 0])
        if "termination" not in self._supplied:
            self.ending.fit(features.nan_to_num(), data.cont[:, 0])
        return {}

    def predict(self, state: Tree, action: Tree) -> Prediction:
        following = self._following(state, action)
        features = self._features(state, action, following)
        return Prediction(state=following, reward=self.reward(features), cont=self.ending(features))

    def learned_outcomes(self) -> set[str]:
        return {"reward", "termination"}

    def _following(self, obs: Tree, action: Tree) -> Tree:
        given = self._dynamics(obs, action)
        if self.spec.action_history and isinstance(given, dict):
            # It is shifted later, whatever the function says of it.
            given = given | {action_history.KEY: obs[action_history.KEY]}
        try:
            return tree.map_leaves(lambda like, leaf: self._dynamics.shaped(leaf, like), obs, given)
        except (KeyError, TypeError, IndexError):
            raise ReverieError(f"{self._dynamics.label} must return a dict with the keys of obs.") from None

    def _features(self, obs: Tree, action: Tree, following: Tree) -> Tensor:
        before, after = self.states.encode(obs), self.states.encode(following)
        return torch.cat([before, self.actions(action), after], dim=1)

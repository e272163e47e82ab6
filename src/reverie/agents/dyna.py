"""Dyna (Sutton 1991): an off-policy learner that also trains on short rollouts of a learned model."""

from contextlib import AbstractContextManager
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from reverie.agents import AGENTS
from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig, QLearningConfig
from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.schedules import Schedule
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.models.ensemble import Ensemble

LEARNERS = {"auto": None} | {name: path for name, path in AGENTS.items() if name != "dyna"}
SHARED_OPTIONS = tuple(OffPolicyConfig.fields)
# With many updates a step, a target that is copied by real steps must be copied sooner.
Q_LEARNER_DEFAULTS = {"target_every": 10}
# Shared options for which Dyna's default stands, and not the learner's.
OWN_DEFAULTS = ("lr", "batch_size", "hidden", "n_step", "updates_per_step")


class DynaConfig(OffPolicyConfig):
    """The options that every off-policy agent has go on to the learner, unless it is given its own."""

    lr: Schedule = option(2e-3)
    updates_per_step: float = option(4.0)
    learner: Part = part("auto", LEARNERS, "The agent that learns: sac for Box actions, dqn for Discrete.")
    model: Part = part("ensemble", {"ensemble": Ensemble}, "Predicts dynamics, reward and termination.")
    fit_every: int = option(100, "Real steps between fits of the model, each followed by imagining.", low=1)
    fit_limit: int = option(
        100_000, "Real transitions shown to one fit; a sample once there are more.", low=1
    )
    rollouts: int = option(1000, "Imagined episodes after each fit.", low=1, high=2**20)
    horizon: int = option(5, "Decisions in an imagined episode.", low=1, high=10_000)
    keep_fits: int = option(4, "Fits after which imagined experience is dropped.", low=1)
    real_share: float = option(0.1, "Share of each batch that is real experience.", low=0, high=1)

    def record(self) -> dict[str, Any]:
        # Shared options are recorded once, so that changing them in a reused file reaches the learner.
        record = super().record()
        inherited = set(SHARED_OPTIONS) - set(self.learner.options)
        record["learner"] = {
            name: value for name, value in record["learner"].items() if name not in inherited
        }
        return record


class Dyna(Agent):
    """Model-based, around any off-policy agent."""

    Config = DynaConfig
    config: DynaConfig
    flow = "dyna"
    action_spaces = (Box, Discrete)
    default_steps = 10_000

    def __init__(self, spec: Spec, config: DynaConfig | None = None) -> None:
        super().__init__(spec, config)
        self.model = self.config.model.build(spec)
        choice = self.config.learner
        if not choice.is_factory or not issubclass(choice.config_class or object, OffPolicyConfig):
            raise ReverieError(
                f"Dyna's learner must be an off-policy agent or its config, not {choice.name}."
            )
        passed = {name: getattr(self.config, name) for name in {*self.config.given, *OWN_DEFAULTS}}
        shared = {name: value for name, value in passed.items() if name in SHARED_OPTIONS}
        self.learner: Agent = choice.source(spec, choice.source.Config(**shared | choice.options))
        # What the learner chose for itself goes into the settings too.
        settled = [name for name in SHARED_OPTIONS if name not in choice.options]
        self.config = self.config.replace(**{name: getattr(self.learner.config, name) for name in settled})

    @classmethod
    def check_actions(cls, space: Space) -> None:
        """Any action can be modelled. The learner decides what it can use."""

    def _build_scaling(self) -> None:
        """The learner does its own scaling, so all there is to settle is which learner."""
        space = self.spec.action_space
        boxes = all(isinstance(leaf, Box) for _, leaf in spaces.leaves(space))
        if self.config.learner.source is None and not boxes and not isinstance(space, Discrete):
            raise ReverieError(f"Dyna has no learner for the action space {space}. It takes Box or Discrete.")
        self.settle("learner", "sac" if boxes else "dqn")
        choice = self.config.learner
        if issubclass(choice.config_class or object, QLearningConfig):
            self.config = self.config.replace(learner=Q_LEARNER_DEFAULTS | choice.as_table())

    def initial(self, n: int) -> Tree:
        return self.learner.initial(n)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        return self.learner.act(step, carry, explore=explore)

    def update(self, batch: Transitions) -> Metrics:
        return self.learner.update(batch)

    def observe(self, steps: Step) -> None:
        self.learner.observe(steps)

    def follow(self, status: Status) -> None:
        super().follow(status)
        self.learner.follow(status)

    def in_precision(self) -> AbstractContextManager[Any]:
        return self.learner.in_precision()

    def return_distribution(self, obs: Tree) -> tuple[Tensor, Tensor] | None:
        return self.learner.return_distribution(obs)

    def value(self, obs: Tree) -> Tensor:
        return self.learner.value(obs)  # type: ignore[operator]

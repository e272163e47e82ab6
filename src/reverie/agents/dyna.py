"""Dyna (Sutton 1991): any learner, trained on short rollouts of a model. MBPO and ME-TRPO configure it."""

import math
from typing import Any, ClassVar

from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from reverie.agents import MODEL_FREE
from reverie.agents.aliases import adopt, overruled
from reverie.agents.base import Agent, AgentConfig, OffPolicyConfig, OnPolicyConfig
from reverie.agents.costs import cost_limit_of
from reverie.agents.ddpg import DDPGConfig
from reverie.agents.dqn import DQNConfig
from reverie.agents.iqn import IQNConfig
from reverie.agents.memory import has_memory
from reverie.agents.model_based import ModelBasedAgent, ModelBasedConfig
from reverie.agents.ppo import PPOConfig
from reverie.agents.pqn import PQNConfig
from reverie.agents.sac import SACConfig
from reverie.agents.sac_discrete import SACDiscreteConfig
from reverie.agents.trpo import TRPOConfig
from reverie.agents.xqc import XQCConfig
from reverie.core import spaces
from reverie.core.counters import Counters
from reverie.core.errors import ReverieError
from reverie.core.options import option, plain
from reverie.core.parts import Part, if_auto, part
from reverie.core.records import Decision, Metrics, Spec, Step
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.distributions import Gaussian
from reverie.nets.features import Inputs
from reverie.nets.normalizers import Rewards

LEARNERS = {"auto": None} | MODEL_FREE
# Imagined steps are plentiful, so targets can follow sooner, PPO's advantages are more than luck,
# PQN can afford to keep exploring, and TRPO can trust them over its critic.
LEARNER_DEFAULTS: dict[Any, dict[str, Any]] = {
    DQNConfig | IQNConfig: {"target_every": 10},
    SACConfig | SACDiscreteConfig | DDPGConfig | XQCConfig: {"tau": 0.05},
    PPOConfig: {"entropy_bonus": 0.0},
    PQNConfig: {"epsilon": "linear:1:0.2"},
    TRPOConfig: {"max_kl": 0.02, "gae_lambda": 0.95, "epochs": 2},
}
# Shared options for which Dyna's default stands, and not the learner's.
OWN_DEFAULTS = ("gamma", "lr", "batch_size", "hidden", "n_step", "updates_per_step")
# An on-policy learner sees each imagined step once, so it takes fewer episodes at a time.
OFF_POLICY_ROLLOUTS, ON_POLICY_ROLLOUTS = 1000, 128
OFF_POLICY_ONLY = (
    "n_step",
    "updates_per_step",
    "train_every",
    "demo_updates",
    "prioritized",
    "keep_fits",
    "real_share",
)
ON_POLICY_ONLY = ("iterations", "validate_every", "validate_share", "least_noise")


class DynaConfig(OffPolicyConfig, ModelBasedConfig):
    """The options that its learner has too go on to the learner."""

    aliases: ClassVar = {name: ("learner", name) for name in OffPolicyConfig.fields}

    lr: Schedule = option(2e-3)
    updates_per_step: float = option(4.0)
    learner: Part = part("auto", LEARNERS, "The agent that learns: sac for Box, dqn for Discrete, else ppo.")
    rollouts: int | None = option(
        None, "Imagined episodes at a time; by default 1,000, or 128 if on-policy.", low=1, high=2**20
    )
    horizon: Schedule = option(5, "Steps in an imagined episode, rounded.", low=1, high=10_000)
    first_share: float = option(
        0.0, "Fraction of imagined episodes that start as real ones did, not anywhere.", low=0, high=1
    )
    keep_fits: int = option(4, "Off-policy: fits after which imagined experience is dropped.", low=1)
    real_share: float = option(
        0.1, "Off-policy: fraction of each batch that is real experience.", low=0, high=1
    )
    iterations: int = option(10, "On-policy: most rounds of imagining and updating after a fit.", low=1)
    validate_every: int | None = option(
        None, "On-policy: rounds between scoring the policy on each member of the model.", low=1
    )
    validate_share: float = option(
        0.7, "On-policy: stop the rounds once a smaller fraction of the members sees a gain.", low=0, high=1
    )
    least_noise: float = option(
        0.2,
        "On-policy: each fit raises the policy's standard deviation to this, for actions in -1..1.",
        above=0,
    )

    def __init__(self, /, **given: Any) -> None:
        super().__init__(**given)
        for name, value in self.set_in_learner().items():
            adopt(self, name, f"learner.{name}", value)

    @property
    def is_on_policy(self) -> bool:
        return issubclass(self.learner.config_class or object, OnPolicyConfig)

    def shared(self) -> list[str]:
        """The options that the learner takes from here."""
        common = AgentConfig if self.is_on_policy else OffPolicyConfig
        # Only a learner can take a whole rollout for its batch.
        takes_all = plain(self.learner.options.get("batch_size", 0)) == "none"
        return [name for name in common.fields if not (name == "batch_size" and takes_all)]

    def set_in_learner(self) -> dict[str, Any]:
        return {name: value for name, value in self.learner.options.items() if name in self.shared()}

    def for_learner(self) -> Any:
        passed = {name: getattr(self, name) for name in self.shared() if name in (*self.given, *OWN_DEFAULTS)}
        return self.learner.source.Config(**passed | self.learner.options)

    def record(self) -> dict[str, Any]:
        # Shared options are recorded once, so that changing them in a reused file reaches the learner.
        record = super().record()
        shared = self.shared()
        record["learner"] = {name: value for name, value in record["learner"].items() if name not in shared}
        return record


class Dyna(ModelBasedAgent):
    """Model-based, around any other agent."""

    Config: ClassVar[Any] = DynaConfig
    config: DynaConfig
    training_parts = (*Agent.training_parts, "reward_fn", "termination_fn")
    default_steps = 10_000
    offline_defaults: ClassVar = {"cautious": True, "steps": 20_000, "horizon": 5, "rollouts": 2000}
    learner_defaults: ClassVar[dict[Any, dict[str, Any]]] = LEARNER_DEFAULTS

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        config = config.replace(**if_auto(config, learner=_usual_learner(spec.action_space)))
        kind: Any = config.learner.config_class or object
        if not issubclass(kind, OnPolicyConfig | OffPolicyConfig) or issubclass(kind, ModelBasedConfig):
            raise ReverieError(
                f"Dyna's learner must be a model-free agent or its config, not {config.learner.name}."
            )
        # From here on each shared option has one name.
        shared = config.set_in_learner()
        own = {name: value for name, value in config.learner.as_table().items() if name not in shared}
        _refuse_idle_options(config)
        for family, defaults in cls.learner_defaults.items():
            if issubclass(kind, family):
                own = overruled(kind, defaults, own) | own
        usual = ON_POLICY_ROLLOUTS if config.is_on_policy else OFF_POLICY_ROLLOUTS
        config = config.replace(learner=own, rollouts=config.rollouts or usual, **shared)
        # What the learner chooses for itself goes into the settings too.
        chosen = config.learner.source.resolve_config(spec, config.for_learner())
        if has_memory(chosen):
            raise ReverieError(
                "Dyna's learner cannot have a memory: the model sees one observation, and imagined episodes "
                "start with no past. Use frame_stack and action_history."
            )
        if cost_limit_of(chosen) is not None:
            raise ReverieError(
                "Dyna's learner cannot keep a cost_limit: imagined steps have no cost. Use mpc."
            )
        return config.replace(**{name: getattr(chosen, name) for name in config.shared()})

    def __init__(self, spec: Spec, config: DynaConfig | None = None) -> None:
        super().__init__(spec, config)
        self.learner: Agent = self.config.learner.source(spec, self.config.for_learner())
        self.scaling_is_fixed = False

    @property
    def flow(self) -> str:
        return "on-policy-dyna" if self.config.is_on_policy else "dyna"

    @property
    def unwrapped(self) -> Agent:
        return self.learner

    @property
    def inputs(self) -> Inputs:  # type: ignore[override]
        return self.learner.inputs

    @property
    def rewards(self) -> Rewards:  # type: ignore[override]
        return self.learner.rewards

    def initial(self, n: int) -> Tree:
        return self.learner.initial(n)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        return self.learner.act(step, carry, explore=explore)

    def update(self, batch: Any) -> Metrics:
        return self.learner.update(batch)

    def update_normalizers(self, steps: Step) -> None:
        super().update_normalizers(steps)
        if not self.scaling_is_fixed:
            self.learner.update_normalizers(steps)
        else:
            # A later reward may still show an earlier one to be an outlier, or a large one to be real.
            self.learner.rewards.observe(steps, max(self.config.warmup_steps, self.config.fit_every))

    def begin_rounds(self) -> None:
        """Make an on-policy learner ready for a new fit. It can move only as far as its noise reaches."""
        # A shift of its inputs' statistics would change the policy by more than its small steps can undo.
        self.scaling_is_fixed = True
        for module in self.learner.modules():
            if isinstance(module, Gaussian):
                module.log_std.data.clamp_(min=math.log(self.config.least_noise))

    def step_schedules(self, counters: Counters) -> None:
        super().step_schedules(counters)
        self.learner.step_schedules(counters)

    def return_distribution(self, obs: Tree, mask: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
        return self.learner.return_distribution(obs, mask)

    def value(self, obs: Tree) -> Tensor:
        return self.learner.value(obs)  # type: ignore[operator]


def _refuse_idle_options(config: DynaConfig) -> None:
    defaults = type(config)()
    for name in OFF_POLICY_ONLY if config.is_on_policy else ON_POLICY_ONLY:
        if getattr(config, name) != getattr(defaults, name):
            kind = "on-policy" if config.is_on_policy else "off-policy"
            raise ReverieError(f"{name} would do nothing, since the learner {config.learner.name} is {kind}.")


def _usual_learner(space: Space) -> str:
    if all(isinstance(leaf, Box) for _, leaf in spaces.leaves(space)):
        return "sac"
    return "dqn" if isinstance(space, Discrete) else "ppo"


class MBPOConfig(DynaConfig):
    gamma: float = option(0.97)
    lr: Schedule = option("linear:3e-3:1e-4")
    updates_per_step: float = option(6.0)
    batch_size: int = option(128)
    horizon: Schedule = option("linear:3:10:5000steps")
    real_share: float = option(0.05)
    fit_every: int = option(50)
    rollouts: int | None = option(500)

    def check(self) -> None:
        if self.is_on_policy:
            raise ReverieError(
                "mbpo needs an off-policy learner, and so Box or Discrete actions. "
                f"For others, or to learn with {self.learner.name}, use dyna or me-trpo."
            )


class MBPO(Dyna):
    """Dyna with many updates a step, on rollouts that grow longer (Janner et al. 2019)."""

    Config = MBPOConfig
    action_spaces = (Box, Discrete)
    default_steps = 5000
    # In so few real steps, the first wild episodes would otherwise drown the small costs of good control.
    learner_defaults = LEARNER_DEFAULTS | {SACConfig: {"value_knee": 0.02}}

    @classmethod
    def can_use(cls, space: Space) -> bool:
        return _usual_learner(space) != "ppo"


class METRPOConfig(DynaConfig):
    learner: Part = option("trpo")
    gamma: float = option(0.97)
    horizon: Schedule = option(30)
    first_share: float = option(1.0)
    rollouts: int | None = option(64)
    fit_every: int = option(250)
    iterations: int = option(15)
    validate_every: int | None = option(5)


class METRPO(Dyna):
    """Dyna with TRPO, for as long as most members of the model see a gain (Kurutach et al. 2018)."""

    Config = METRPOConfig

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        model = config.model
        if model.name == "ensemble" and model.resolved()["elites"] == "none":
            # Every member has a say in the validation.
            config = config.replace(model=model.as_table() | {"elites": model.resolved()["members"]})
        return super().resolve_config(spec, config)

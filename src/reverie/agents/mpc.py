"""Model-predictive control: plan ahead in a model at every step, and take the first action."""

from typing import Any, ClassVar, Literal

from gymnasium.spaces import Box

from reverie.agents.base import OffPolicyConfig
from reverie.agents.costs import CostOptions, aim_of
from reverie.agents.model_based import ModelBasedAgent, ModelBasedConfig
from reverie.agents.planning import Planning
from reverie.core.errors import ReverieError
from reverie.core.masks import mask_of
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree
from reverie.planners import PLANNERS
from reverie.planners.base import Planner
from reverie.planners.budget import Budget
from reverie.planners.lookahead import Lookahead
from reverie.planners.sampling import SamplingPlanner


class MPCConfig(CostOptions, ModelBasedConfig):
    model: Part = option("mlp")
    fit_every: int = option(50)
    planner: Part = part("cem", PLANNERS, "Searches for the best sequence of actions.")
    horizon: int = option(20, "Steps that a plan looks ahead.", low=1, high=1000)
    gamma: float = option(1.0, "Discount for each step of a plan.", low=0, high=1)
    particles: int = option(
        0, "Noisy rollouts of each candidate; 0 follows each member's mean once.", low=0, high=1000
    )
    precision: Literal["auto", "fp32"] = option("auto", "Models and planners always work in fp32.")
    storage: Part = OffPolicyConfig.storage
    warmup_steps: int = OffPolicyConfig.warmup_steps
    warmup_policy: Part = OffPolicyConfig.warmup_policy
    capture: bool | None = OffPolicyConfig.capture
    compile: bool = OffPolicyConfig.compile
    storage_device: Literal["auto", "cpu"] = OffPolicyConfig.storage_device


class MPC(Planning, ModelBasedAgent):
    """Model predictive control: it plans every decision, so it needs few real steps and is slow to act."""

    Config: ClassVar[Any] = MPCConfig
    config: MPCConfig
    budget: Budget | None
    flow = "planning"
    acting_options = ("planner", "horizon", "particles", "gamma", "capture")
    is_planner = True
    default_steps = 1000
    offline_defaults: ClassVar = {"cautious": True, "model": "ensemble", "steps": 5000}

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        return config.replace(precision="fp32")

    def __init__(self, spec: Spec, config: MPCConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        limit = config.cost_limit
        self.register_module("budget", None if limit is None else Budget(self.world, aim_of(limit)))
        lookahead = Lookahead(self.world, config.horizon, config.gamma, config.particles)
        self.planner = config.planner.build_a(Planner, lookahead.within(self.caution, self.budget))
        if (self.caution or self.budget) and not isinstance(self.planner, SamplingPlanner):
            name = "cost_limit" if self.budget else "cautious, the default offline,"
            raise ReverieError(f"{name} needs a sampling planner, as cem is, and not {config.planner.name}.")
        wants_warmup = "warmup_steps" in config.given or config.warmup_policy.source is not None
        if not self.world.learned_outcomes() and not wants_warmup and self.budget is None:
            self.config = config.replace(warmup_steps=0)

    def initial(self, n: int) -> Tree:
        return {"plan": self.no_plans(n)} | (
            {} if self.budget is None else {"account": self.budget.initial(n)}
        )

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        budget = self.budget
        account = {} if budget is None else budget.opened(carry["account"], step.first)
        allowance = None if budget is None else budget.allowance(account, self.config.horizon)
        plan = self.next_plans(step, carry["plan"], explore, allowance)
        action = self.planner.lookahead.action(plan[:, 0], mask_of(step))
        if budget is None:
            return Decision(action), {"plan": plan}
        return Decision(action), {"plan": plan, "account": budget.charged(account, step.obs, action)}


class PETSConfig(MPCConfig):
    model: Part = option("ensemble")
    particles: int = option(3)


class PETS(MPC):
    """MPC with CEM, on particles that each stay with one member of an ensemble (Chua et al. 2018)."""

    Config = PETSConfig


class ILQRConfig(MPCConfig):
    planner: Part = option("ilqr")


class ILQR(MPC):
    """MPC with iterative LQR, which follows the model's derivatives (Tassa et al. 2012)."""

    Config = ILQRConfig
    action_spaces = (Box,)

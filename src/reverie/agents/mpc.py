"""Model-predictive control: plan ahead in a model at every step, and take the first action."""

from contextlib import nullcontext
from typing import Any, ClassVar, Literal

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.agents.base import OffPolicyConfig
from reverie.agents.model_based import ModelBasedAgent, ModelBasedConfig
from reverie.compile.control import needs_python
from reverie.core import tree
from reverie.core.masks import mask_of
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Spec, Step
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.planners import PLANNERS
from reverie.planners.base import Planner
from reverie.planners.lookahead import Lookahead

FIXED_SEED = 0
# More rollouts at once than this would only push the model's activations out of a CPU's cache.
ROLLOUTS_AT_ONCE = {"cpu": 2048}
ROLLOUTS_AT_ONCE_ELSEWHERE = 2**17


class MPCConfig(ModelBasedConfig):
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


class MPC(ModelBasedAgent):
    """Model predictive control: it plans every decision, so it needs few real steps and is slow to act."""

    Config: ClassVar[Any] = MPCConfig
    config: MPCConfig
    flow = "planning"
    acting_options = ("planner", "horizon", "particles", "gamma", "capture")
    is_planner = True
    default_steps = 1000

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        return config.replace(precision="fp32")

    def __init__(self, spec: Spec, config: MPCConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        lookahead = Lookahead(self.world, config.horizon, config.gamma, config.particles)
        self.planner = config.planner.build_a(Planner, lookahead)
        wants_warmup = "warmup_steps" in config.given or config.warmup_policy.source is not None
        if not self.world.learned_outcomes() and not wants_warmup:
            self.config = config.replace(warmup_steps=0)

    def initial(self, n: int) -> Tree:
        return {"plan": torch.zeros(n, self.config.horizon, self.planner.lookahead.width)}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        """Without `explore`, the planner's noise is always the same, and so is its answer."""
        needs_python("a planner's decision is compiled by itself")
        lookahead, device = self.planner.lookahead, self.spec.device
        room = ROLLOUTS_AT_ONCE.get(device.type, ROLLOUTS_AT_ONCE_ELSEWHERE)
        slots_at_once = max(room // (self.planner.rollouts * lookahead.copies), 1)
        mask = mask_of(step)
        plans = []
        for slots in torch.arange(len(step.first), device=device).split(slots_at_once):
            given = tree.take((step.obs, step.first, mask, carry["plan"]), slots)
            with nullcontext() if explore else forked(device, FIXED_SEED), torch.no_grad():
                plans.append(self.graphs.loop(self._plan, *given))
        plan = torch.cat(plans)
        return Decision(lookahead.action(plan[:, 0], mask)), {"plan": plan}

    def _plan(self, obs: Tree, first: Tensor, mask: Tensor | None, last_plan: Tensor) -> Tensor:
        shifted = torch.cat([last_plan[:, 1:], last_plan[:, -1:]], dim=1)
        guess = torch.where(first.view(-1, 1, 1), 0.0, shifted)
        with self.planner.lookahead.masking(mask):
            return self.planner.plan(self.world.encode(obs), guess)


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

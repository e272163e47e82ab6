"""Several agents as one: each plays the slots of its role."""

from dataclasses import replace

from torch import nn

from reverie.agents.base import Agent, AgentConfig
from reverie.agents.memory import acting_spec
from reverie.core import players, spaces, tree
from reverie.core.counters import Counters
from reverie.core.records import NO_INFO, Decision, Spec, Step
from reverie.core.tree import Tree
from reverie.envs.opponents import OwnView
from reverie.envs.teams import Role


class Team(Agent):
    """It only acts. Each member learns in a flow of its own, and its spec names its players."""

    has_normalizers = False

    def __init__(self, spec: Spec, members: dict[str, Agent]) -> None:
        first = next(iter(members.values()))
        config = AgentConfig(capture=getattr(first.unwrapped.config, "capture", None))
        super().__init__(replace(spec, has_separate_policies=True), config)
        self.default_steps = first.default_steps * len(members)  # type: ignore[misc]
        self._role_names = list(members)
        self.learners = nn.ModuleList(members.values())
        self._views: dict[int, list[tuple[Role, OwnView]]] = {}

    @classmethod
    def resolve_config(cls, spec: Spec, config: AgentConfig) -> AgentConfig:
        return config

    @property
    def members(self) -> dict[str, Agent]:
        return dict(zip(self._role_names, self.learners, strict=True))  # type: ignore[arg-type]

    def initial(self, n: int) -> Tree:
        if n not in self._views:
            self._views[n] = [self._view_of(member, n) for member in self.members.values()]
        carries = [view.initial(len(role.slots)) for role, view in self._views[n]]
        # Every leaf of a carry has a row for each slot.
        return {
            str(index): tree.map_leaves(lambda leaf: leaf[:1].expand(n, *leaf.shape[1:]).clone(), carry)
            for index, carry in enumerate(carries)
        }

    def _view_of(self, member: Agent, slots: int) -> tuple[Role, OwnView]:
        joint = replace(players.without_keys(self.spec), num_envs=slots, **NO_INFO)
        role = Role(joint, member.spec.players)
        return role, OwnView(member, acting_spec(member), players.seats_of(role.spec))

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        slots = len(step.ready)
        step = replace(step, obs=players.own_part(self.spec, step.obs))
        action = spaces.map_space(
            lambda leaf: step.ready.new_zeros((slots, *leaf.shape), dtype=spaces.tensor_dtype(leaf)),
            self.spec.action_space,
        )
        carry = tree.clone(carry)
        for (role, view), held in zip(self._views[slots], carry.values(), strict=True):
            decision, own = view.act(role.step_of(step), tree.take(held, role.slots), explore=explore)
            role.put(decision.action, action)
            tree.map_leaves(lambda rows, new, at=role.slots: rows.index_copy_(0, at, new), held, own)
        return Decision(action), carry

    def step_schedules(self, counters: Counters) -> None:
        """Each member's flow does so."""

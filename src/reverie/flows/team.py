"""Separate policies: one env, and for each role the flow that its agent has when it is alone."""

from collections.abc import Callable
from dataclasses import dataclass

from reverie.agents.base import Agent
from reverie.agents.team import Team
from reverie.compile.control import needs_python
from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.players import AGENT_ID
from reverie.core.protocols import Env, State
from reverie.core.records import Decision, Metrics, Spec, Step
from reverie.core.tree import Tree
from reverie.envs.source import as_shown
from reverie.envs.teams import Role, RoleEnv
from reverie.flows.base import Flow
from reverie.flows.hooks import Hook


@dataclass
class Member:
    name: str
    role: Role
    env: RoleEnv
    flow: Flow

    def named(self, metrics: Metrics | None) -> Metrics:
        return {f"{self.name}/{name}": value for name, value in (metrics or {}).items()}


class Learners(Hook):
    """The policy of the real env: it gathers what each member's own collector decides."""

    def __init__(self, members: list[Member], spec: Spec) -> None:
        self._members = members
        self._blank_action = spaces.blank(spec.action_space, spec.num_envs, spec.device)

    def initial(self, n: int) -> Tree:
        return {}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        needs_python("each role's decision is compiled by itself")
        action = tree.clone(self._blank_action)
        for member in self._members:
            member.role.put(member.flow.collector.decide().action, action)
        return Decision(action), carry

    def take_metrics(self) -> Metrics:
        metrics: Metrics = {}
        for member in self._members:
            for hook in member.flow.attached_hooks:
                metrics |= member.named(hook.take_metrics())
        return metrics

    def state_dict(self) -> State:
        states = {member.name: member.flow.state_dict() for member in self._members}
        for state in states.values():
            # Only the run has a clock.
            state["status"]["seconds"] = 0.0
        return states

    def load_state_dict(self, state: State) -> None:
        for member in self._members:
            member.flow.load_state_dict(state[member.name])


class TeamFlow(Flow):
    """The members' flows are always paused, so that each `advance` of theirs takes one tick."""

    def __init__(self, env: Env, agent: Team, make_flow: Callable[[Env, Agent], Flow]) -> None:
        super().__init__(env, agent)
        self.members = [_member(env.spec, name, each, make_flow) for name, each in agent.members.items()]
        learners = Learners(self.members, env.spec)
        self.collector.use(learners)
        self.attached_hooks.set("learners", learners)

    def advance(self) -> Metrics | None:
        return self._run_cycle(self._cycle)

    def finish(self) -> Metrics | None:
        metrics: Metrics = {}
        for member in self.members:
            metrics |= member.named(member.flow.finish())
        self._count_updates()
        return metrics

    def _cycle(self) -> None:
        while True:
            step = self.collect()
            for member in self.members:
                self._hand_over(member, step)
            self._count_updates()
            if self._is_cycle_over():
                return

    def _hand_over(self, member: Member, step: Step) -> None:
        flow = member.flow
        # So that its schedules are as far along as the run is.
        flow.status.total_steps = round(max(flow.status.steps, 1) / max(self.status.progress, 1e-9))
        member.env.next_step = member.role.step_of(step)
        metrics = flow.advance()
        if member.env.next_step is not None:
            raise ReverieError(f"Separate policies need a flow that takes one tick when paused, not {flow}.")
        if metrics:
            self._report(member.named(metrics))
        for episode in flow.collector.episodes.take_finished():
            self.row_sums.add(member.named({"return": episode.total}))

    def _count_updates(self) -> None:
        self.status.updates = sum(member.flow.status.updates for member in self.members)


def _member(joint: Spec, name: str, agent: Agent, make_flow: Callable[[Env, Agent], Flow]) -> Member:
    spec = agent.spec
    role = Role(joint, spec.players)
    env = RoleEnv(role.spec)
    flow = make_flow(as_shown(env, AGENT_ID in spec.added_keys, spec.frame_stack, spec.action_history), agent)
    if flow.is_offline:
        raise ReverieError("An offline agent takes no steps, so it cannot have separate policies.")
    flow.status.pause_at = 0
    return Member(name, role, env, flow)

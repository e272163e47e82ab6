"""Fill a rollout, learn from it, throw it away."""

from typing import Any

from torch import Tensor

from reverie.agents.base import Agent, OnPolicyConfig
from reverie.compile.control import needs_python, on_host, until, when
from reverie.core import tree
from reverie.core.errors import warn
from reverie.core.graphs import EAGER
from reverie.core.protocols import Env, State, declares
from reverie.core.records import Decision, Metrics, PaddedRollout, Rollout, Step
from reverie.flows.base import Flow, config_of
from reverie.flows.bursts import bursts_for
from reverie.storage.rollout import RolloutStorage

# Several epochs on a handful of rows would harm the final policy.
SMALLEST_LAST_ROLLOUT = 0.25


class OnPolicy(Flow):
    """Fills a rollout, learns from it, and drops it."""

    def __init__(self, env: Env, agent: Agent, storage: Any = None) -> None:
        self.config = config_of(agent, OnPolicyConfig, "on-policy")
        if storage is None:
            spec = env.spec.for_storage(self.config.storage_device)
            storage = self.config.storage.build(spec, self.config.rollout_steps)
        super().__init__(env, agent, storage)
        # More than one waits only while learning is put off to the end of an episode.
        self._rollouts: list[Rollout] = []
        self._has_warned = False
        self._bursts = bursts_for(self, OnPolicy)
        self.actors_started = 0
        """A run may go on with actors or without. Their count is kept, so that later ones get new seeds."""

    def advance(self) -> Metrics | None:
        self.collector.prepare()
        return self._run_cycle(lambda: self.graphs.loop(self._collect_and_learn))

    def finish(self) -> Metrics | None:
        worthwhile = len(self.storage) >= SMALLEST_LAST_ROLLOUT * self.config.rollout_steps
        if worthwhile or not (self.status.updates or self._rollouts):
            self._rollouts.append(drain(self.storage, self.agent))
        return self._run_cycle(self._learn_from_waiting)

    def _collect_and_learn(self) -> None:
        for _ in until(self._is_cycle_over):
            self.graphs.loop(self._fill)
            when(self._is_full(), self._take_rollout)
            if self._rollouts and not self.must_act:
                self._learn_from_waiting()

    def _fill(self) -> None:
        def is_done() -> Tensor:
            may_learn = ~self.collector.in_episode & self.learns_between_episodes
            return self._counters.paused | self._is_full() | may_learn

        for _ in until(is_done):
            if self._bursts is None or not self._bursts.can_start(self.learns_between_episodes):
                self.collect()
            else:
                self._bursts.run(self.storage.room())

    def _is_full(self) -> Tensor | bool:
        if declares(self.storage, "has_fixed_shapes"):
            return self.storage.is_full().cpu()
        needs_python(f"its storage is a {type(self.storage).__name__}")
        return bool(self.storage.full)

    def _take_rollout(self) -> None:
        if isinstance(self.storage, RolloutStorage):
            is_short = 2 * self.storage.valid_rows.sum() < self.storage.decisions
            when(is_short, lambda: on_host(self._warn_of_few))
        rollout = drain(self.storage, self.agent)
        if self.learns_between_episodes:
            needs_python("its rollouts wait for the end of an episode")
            self._rollouts.append(rollout)
        else:
            self._learn_from(rollout)

    def _warn_of_few(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"A rollout ended at {len(self.storage):,} of its {self.storage.decisions:,} steps, because "
                "most slots idle while a few fill their share. If that lasts, lower num_envs or raise "
                "rollout_steps."
            )

    def _learn_from_waiting(self) -> None:
        while self._rollouts:
            self._learn_from(self._rollouts.pop(0))

    def _learn_from(self, rollout: Rollout) -> None:
        graphs = self.graphs if isinstance(rollout, PaddedRollout) else EAGER
        graphs.loop(self.observe_steps, rollout.steps)
        when(rollout.valid.any(), lambda: graphs.loop(self._learn_and_report, rollout))

    def _learn_and_report(self, rollout: Rollout) -> None:
        self._report(self.learn([rollout]))

    def state_dict(self) -> State:
        waiting = [(vars(each.steps), vars(each.decisions), each.valid) for each in self._rollouts]
        return super().state_dict() | {"_rollouts": waiting}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._rollouts = []
        for steps, decisions, valid in state["_rollouts"]:
            is_padded = _pads(self.storage, self.agent) and len(valid) == self.storage.rows
            kind = PaddedRollout if is_padded else Rollout
            rollout = kind(steps=Step(**steps), decisions=Decision(**decisions), valid=valid)
            self._rollouts.append(tree.to_device(rollout, self.env.spec.device))


def drain(storage: Any, agent: Agent) -> Rollout:
    """With fixed shapes, if both can have them."""
    if _pads(storage, agent):
        return storage.drain_padded()
    needs_python("its rollouts vary in length")
    return storage.drain()


def _pads(storage: Any, agent: Agent) -> bool:
    return declares(storage, "has_fixed_shapes") and agent.unwrapped.takes_padded_rollouts

"""What every flow has."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.capturing import attach_graphs
from reverie.agents.modes import in_precision, train_mode
from reverie.compile.control import when
from reverie.core import masks, tree
from reverie.core.errors import ReverieError
from reverie.core.graphs import EAGER
from reverie.core.metrics import MetricSums
from reverie.core.protocols import Env, State, Storage
from reverie.core.records import Metrics, Step
from reverie.core.state import attribute_state, load_attribute_state
from reverie.core.status import Status
from reverie.envs.wrappers import share_status
from reverie.flows.bonuses import bonuses_for
from reverie.flows.collector import Collector
from reverie.flows.cost_limit import cost_hook_for
from reverie.flows.diagnostics import Diagnostics

Config = TypeVar("Config")


class Flow:
    """Alternates collecting and learning. A subclass writes `advance`.

    Between two cycles the runner logs, evaluates, saves and stops. Storages, collectors, tensors and
    plain values that are public attributes go into checkpoints.
    """

    runs_loops = True
    """So a subclass's own methods are never recorded."""
    is_offline = False

    def __init__(self, env: Env, agent: Agent, storage: Storage | None = None) -> None:
        self.env = env
        self.agent = agent.to(env.spec.device).eval()
        self.storage: Any = storage
        self.status = Status()
        self.graphs = attach_graphs(agent)
        self.collector = Collector(env, agent, storage, status=self.status)
        self.collector.run_on(self.graphs)
        share_status(env, self.status)
        self.attached_hooks = self.collector.hooks
        self.attached_hooks.set("diagnostics", Diagnostics(agent.unwrapped, env.spec))
        self.attached_hooks.set("bonuses", bonuses_for(agent.unwrapped, self.collector))
        self.attached_hooks.set("cost_limit", cost_hook_for(agent, self.collector))
        self.learns_between_episodes = False
        """The runner says so before each cycle, as it says where to pause."""
        self.row_sums = MetricSums(env.spec.device)
        """What the cycles have reported since the last row of metrics."""
        self._counters = self.collector.counters
        self._cycle_sums = MetricSums(env.spec.device)
        self._update_sums = MetricSums(env.spec.device)
        self._has_learned = torch.tensor(False)
        self._closed = False

    def advance(self) -> Metrics | None:
        """Run one cycle, and return what it measured. Stop collecting once `status.paused` holds."""
        raise NotImplementedError

    def finish(self) -> Metrics | None:
        """Learn from what is left once the budget is spent. It runs after the last checkpoint."""
        return None

    @property
    def must_act(self) -> Tensor:
        """Whether learning has to wait for the end of the episode that is under way."""
        return self.collector.in_episode & self.learns_between_episodes

    def collect(self) -> Step:
        """One tick of the real env."""
        self.collector.prepare()
        with torch.no_grad():
            self.graphs.loop(self._collect)
        return self.collector.latest()

    def _collect(self) -> None:
        self.graphs.loop(self.agent.step_schedules, counters=self._counters)
        self.collector.advance()

    def observe(self, step: Step) -> None:
        """Show one real tick to the agent's normalisers."""
        self._note_masks(step)
        self.graphs.loop(self._observe_tick, replace(step, info={}))

    def _observe_tick(self, step: Step) -> None:
        when(step.ready.any(), lambda: self.observe_steps(tree.map_leaves(lambda leaf: leaf[None], step)))

    def observe_steps(self, steps: Step) -> None:
        """As `observe`, for `[T, N]` steps."""
        self._note_masks(steps)
        # Rollouts and demos vary in length, and each length would be recorded.
        graphs = self.graphs if len(steps.ready) == 1 else EAGER
        graphs.call(self.agent.update_normalizers, steps)
        for hook in self.attached_hooks:
            hook.on_steps(steps, graphs)

    def _note_masks(self, step: Step) -> None:
        if masks.KEY in step.info:
            self.agent.took_masks = True

    def learn(self, batches: Iterable[Any]) -> Metrics:
        """Update the agent on each batch, and return the mean of its metrics."""
        agent, sums = self.agent, self._update_sums
        update = self.attached_hooks.around(lambda batch: agent.update(batch) or {})
        sums.clear()
        with train_mode(agent), in_precision(agent.config.precision, agent.spec.device), torch.enable_grad():
            for batch in batches:
                self.graphs.loop(agent.step_schedules, counters=self._counters)
                sums.add(update(batch))
                self._counters.updates += 1
        return sums.finite_means(self.status)

    def _run_cycle(self, cycle: Callable[[], object]) -> Metrics | None:
        """For a cycle that may learn many times. Returns the mean of what it reports."""
        self._has_learned.fill_(False)
        self._cycle_sums.clear()
        cycle()
        return self._cycle_sums.means() if self._has_learned else None

    def _report(self, metrics: Metrics) -> None:
        """A row gets the mean over the reports, and so does not depend on where the clock ended a cycle."""
        self._cycle_sums.add(metrics)
        self.row_sums.add(metrics)
        self._has_learned.fill_(True)

    def _is_cycle_over(self) -> Tensor:
        return self._counters.paused | (self._has_learned & self._counters.has_had_its_time)

    def close(self) -> None:
        """Close the env. A second call does nothing, so every way out of a run can make one."""
        if not self._closed:
            self._closed = True
            self.env.close()

    def state_dict(self) -> State:
        return attribute_state(self, skip=("env", "agent", "learns_between_episodes"))

    def load_state_dict(self, state: State) -> None:
        load_attribute_state(self, state)


def config_of(agent: Agent, kind: type[Config], flow: str) -> Config:
    if not isinstance(agent.config, kind):
        raise ReverieError(
            f"The {flow} flow cannot train {type(agent).__name__}: it needs a {kind.__name__}."
        )
    return agent.config

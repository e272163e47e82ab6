"""What every flow has."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.capturing import attach_graphs
from reverie.agents.configs import AgentConfig
from reverie.compile.control import is_recording, needs_python, on_host, when
from reverie.core import masks, tree
from reverie.core.errors import NonFiniteError, ReverieError
from reverie.core.graphs import EAGER
from reverie.core.metrics import MetricSums
from reverie.core.protocols import Env, State, Storage
from reverie.core.records import Metrics, Step, Transitions
from reverie.core.state import attribute_state, load_attribute_state
from reverie.core.status import Status
from reverie.envs.wrappers import share_status
from reverie.flows.bonuses import Bonuses
from reverie.flows.collector import Collector
from reverie.flows.vitals import Vitals
from reverie.storage.hindsight import Hindsight
from reverie.storage.replay import Replay
from reverie.storage.trajectories import Trajectory, as_ticks, assign_to_slots, most_rows

Config = TypeVar("Config")
WITH_BONUSES = "a bonus runs in PyTorch"


class Flow:
    """Alternates collecting and learning. A subclass writes `advance`.

    Between two cycles the runner logs, evaluates, saves and stops. Storages, collectors, tensors and
    plain values that are public attributes go into checkpoints.
    """

    runs_loops = True
    """So a subclass's own methods are never recorded."""
    takes_demos = False
    """Whether its storage may be filled with recorded steps."""
    is_offline = False
    """Whether it takes no real step, and imitates the recorded actions."""

    def __init__(self, env: Env, agent: Agent, storage: Storage | None = None) -> None:
        self.env = env
        self.agent = agent.to(env.spec.device).eval()
        self.storage: Any = storage
        self.status = Status()
        self.graphs = attach_graphs(agent)
        self.collector = Collector(env, agent, storage, status=self.status)
        self.collector.run_on(self.graphs)
        self._counters = self.collector.counters
        share_status(env, self.status)
        self.vitals = Vitals(agent.unwrapped, env.spec)
        self.learns_between_episodes = False
        self.demo_steps = 0
        self.starts_trained = False
        """Whether `init_from` gave the agent what it needs to act."""
        self.bonuses: Bonuses | None = None
        config = agent.unwrapped.config
        if isinstance(config, AgentConfig) and config.intrinsic.members:
            self.bonuses = Bonuses(agent.unwrapped, env.spec, self.status)
            self.prepare_for_bonuses(self.collector)
        elif getattr(config, "reward_free", False):
            raise ReverieError("reward_free needs a bonus to learn from. Name one, as in --intrinsic rnd.")
        self._closed = False
        self.row_sums = MetricSums(env.spec.device)
        """What the cycles of `_run_cycle` have learned since the last row of metrics."""
        self._cycle_sums = MetricSums(env.spec.device)
        self._update_sums = MetricSums(env.spec.device)
        self._has_learned = torch.tensor(False)

    def advance(self) -> Metrics | None:
        """Run one cycle, and return what it measured. Stop collecting once `status.paused` holds."""
        raise NotImplementedError

    def finish(self) -> Metrics | None:
        """Learn from what is left once the budget is spent. It runs after the last checkpoint."""
        return None

    @property
    def must_act(self) -> bool:
        """Whether learning has to wait, because an episode is under way and `train_between` is "episodes"."""
        return self.learns_between_episodes and bool(self.collector.in_episode)

    def prepare_for_bonuses(self, collector: Collector) -> None:
        """Have a collector's storage keep, and later show, what the bonuses need."""
        if self.bonuses is None:
            return
        is_real = collector.env is self.env
        collector.novelty = self.bonuses.novelty if is_real else self.bonuses.imagining(collector.env.spec)
        if isinstance(collector.storage, Replay):
            collector.storage.shows_windows = True

    def take_demos(self, trajectories: Sequence[Trajectory]) -> None:
        """Store recorded steps as if they had just been taken, but count none of them."""
        spec = getattr(self.storage, "spec", self.env.spec)
        shares = assign_to_slots(trajectories, spec.num_envs)
        if isinstance(self.storage, Replay) and most_rows(shares) > self.storage.held:
            raise ReverieError(
                f"The demos do not fit the replay. Raise storage.capacity from {self.storage.capacity:,} "
                f"to at least {most_rows(shares) * spec.num_envs:,}."
            )
        lacking = {key for key in spec.info_keys for each in trajectories if key not in each.info}
        if lacking and isinstance(self.storage, Hindsight):
            raise ReverieError(
                f"The demos' infos lack {min(lacking)}, which hindsight replay's rewards may need."
            )
        for decisions, steps in as_ticks(shares, spec):
            self.show(steps)
            for tick in range(int(steps.ready.any(1).sum())):
                self.collector.store(*tree.map_leaves(lambda leaf, tick=tick: leaf[tick], (decisions, steps)))
        self.demo_steps += sum(map(len, trajectories))

    def collect(self) -> Step:
        """One tick of the real env."""
        self.collector.prepare()
        with torch.no_grad():
            self.graphs.loop(self._collect)
        return self.collector.latest()

    def _collect(self) -> None:
        self._step_schedules()
        self.collector.advance()
        self.graphs.call(self._see_actions)

    def _see_actions(self) -> None:
        self.vitals.see_actions(self.collector.pending.action, self.collector.step)

    def _step_schedules(self) -> None:
        """Bring the agent's schedules up to date."""
        self.graphs.loop(self.agent.step_schedules, counters=self._counters)

    def observe(self, step: Step) -> None:
        """Show one real tick to the agent's normalisers."""
        self._note_masks(step)
        self.graphs.loop(self._show_tick, replace(step, info={}))

    def _note_masks(self, step: Step) -> None:
        """It is stored with the weights, so that the trained policy asks for masks too."""
        if masks.KEY in step.info:
            self.agent.took_masks = True  # type: ignore[assignment]

    def _show_tick(self, step: Step) -> None:
        when(step.ready.any(), lambda: self.show(tree.map_leaves(lambda leaf: leaf.unsqueeze(0), step)))

    def show(self, steps: Step) -> None:
        """Show real `[T, N]` steps, each of them once, to the normalisers and the bonuses."""
        self._note_masks(steps)
        # Rollouts and demos vary in length, and each length would be recorded.
        graphs = self.graphs if len(steps.ready) == 1 else EAGER
        graphs.call(self.agent.observe, steps)
        self.vitals.see_steps(steps, graphs)
        if self.bonuses is not None:
            needs_python(WITH_BONUSES)
            self.bonuses.explorer.observe(steps)

    def learn(self, batches: Iterable[Any]) -> Metrics:
        """Update the agent on each batch, and return the mean of its metrics."""
        agent, sums = self.agent, self._update_sums
        sums.clear()
        with agent.learning(), agent.in_precision(), torch.enable_grad():
            for batch in batches:
                self._step_schedules()
                sums.add(self._update(batch))
                self._counters.updates += 1
        if not is_recording():
            return self.checked(sums.means())
        when(~sums.is_finite(), lambda: on_host(lambda: self.checked(sums.means())))
        return sums.means()

    def _update(self, batch: Any) -> Metrics:
        if self.bonuses is None:
            return self.agent.update(batch) or {}
        needs_python(WITH_BONUSES)
        rewarded, metrics = self.bonuses.added_to(batch)
        metrics |= self.agent.update(rewarded) or {}
        if isinstance(batch, Transitions):
            batch.error = rewarded.error
        return metrics

    def _run_cycle(self, cycle: Callable[[], object]) -> Metrics | None:
        """For a cycle that may hold many bouts of learning. Returns the mean of what it reports."""
        self._has_learned.fill_(False)
        self._cycle_sums.clear()
        cycle()
        return self._cycle_sums.means() if self._has_learned else None

    def _report(self, metrics: Metrics) -> None:
        """A row gets the mean over the bouts, and so does not depend on where the clock ended a cycle."""
        self._cycle_sums.add(metrics)
        self.row_sums.add(metrics)
        self._has_learned.fill_(True)

    def _is_cycle_over(self) -> Tensor:
        return self._counters.paused | (self._has_learned & self._counters.has_had_its_time)

    def checked(self, metrics: Metrics) -> Metrics:
        """Stop the run on a loss that is not finite, before the agent acts on broken weights."""
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise NonFiniteError(
                    f"The metric '{name}' became {float(value)} in an update at step {self.status.steps:,}. "
                    "Lower lr, or look for very large observations or rewards."
                )
        return metrics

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

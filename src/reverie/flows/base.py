"""What every flow has."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from reverie.agents.base import Agent
from reverie.agents.capturing import lend_graphs
from reverie.agents.configs import AgentConfig
from reverie.core import tree
from reverie.core.errors import NonFiniteError, ReverieError
from reverie.core.protocols import Env, State, Storage
from reverie.core.records import Metrics, Step, Transitions
from reverie.core.state import attribute_state, load_attribute_state
from reverie.core.status import Status
from reverie.envs.wrappers import let_follow
from reverie.flows.bonuses import Bonuses
from reverie.flows.collector import Collector
from reverie.flows.fixed_collector import FixedCollector
from reverie.flows.vitals import Vitals
from reverie.storage.hindsight import Hindsight
from reverie.storage.replay import Replay
from reverie.storage.trajectories import Trajectory, as_ticks, longest_share, share_out

Config = TypeVar("Config")
UNSEEN_SHARE = 1 / 16
MOST_UNSEEN_ROWS = 256


class Flow:
    """Alternates collecting and learning. A subclass writes `advance`.

    Between two cycles the runner logs, evaluates, saves and stops. Storages, collectors, tensors and
    plain values that are public attributes go into checkpoints.
    """

    takes_demos = False
    """Whether its storage may be filled with recorded steps."""
    is_offline = False
    """Whether it takes no real step, and imitates the recorded actions."""

    def __init__(self, env: Env, agent: Agent, storage: Storage | None = None) -> None:
        self.env = env
        self.agent = agent.to(env.spec.device).eval()
        self.storage: Any = storage
        self.status = Status()
        self.graphs = lend_graphs(agent)
        self.collector = (
            FixedCollector(env, agent, storage, status=self.status, graphs=self.graphs)
            if self.graphs.fixed_shapes
            else Collector(env, agent, storage, status=self.status)
        )
        let_follow(env, self.status)
        self.vitals = Vitals(agent.innermost, env.spec)
        self.learns_between_episodes = False
        self.demo_steps = 0
        self.starts_trained = False
        """Whether `init_from` gave the agent what it needs to act."""
        self.bonuses: Bonuses | None = None
        config = agent.innermost.config
        if isinstance(config, AgentConfig) and config.intrinsic.members:
            self.bonuses = Bonuses(agent.innermost, env.spec, self.status)
            self.prepare_for_bonuses(self.collector)
        elif getattr(config, "reward_free", False):
            raise ReverieError("reward_free needs a bonus to learn from. Name one, as in --intrinsic rnd.")
        self._closed = False
        self._unseen: list[Step] = []

    def advance(self) -> Metrics | None:
        """Run one cycle, and return what it measured. Stop collecting once `status.paused` holds."""
        raise NotImplementedError

    def finish(self) -> Metrics | None:
        """Learn from what is left once the budget is spent. It runs after the last checkpoint."""
        self._show_unseen()
        return None

    @property
    def must_act(self) -> bool:
        """Whether learning has to wait, because an episode is under way and `train_between` is "episodes"."""
        return self.learns_between_episodes and self.collector.in_episode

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
        shares = share_out(trajectories, spec.num_envs)
        if isinstance(self.storage, Replay) and longest_share(shares) > self.storage.held:
            raise ReverieError(
                f"The demos do not fit the replay. Raise storage.capacity from {self.storage.capacity:,} "
                f"to at least {longest_share(shares) * spec.num_envs:,}."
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
        self.agent.follow(self.status)
        steps_before = self.status.steps
        step = self.collector.tick()
        if self.vitals.is_look_due(steps_before, self.status.steps):
            self.vitals.see_actions(self.collector.pending.action, step)
        return step

    def observe(self, step: Step) -> None:
        """Show one real tick to the agent's normalisers.

        Once a tick is too small a share of the run to move them, several are shown at once, for speed.
        """
        if not step.ready.any():
            return
        self._unseen.append(tree.clone(replace(step, info={})))
        rows = len(self._unseen) * len(step.ready)
        if rows >= min(self.status.steps * UNSEEN_SHARE, MOST_UNSEEN_ROWS):
            self._show_unseen()

    def _show_unseen(self) -> None:
        if self._unseen:
            self.show(tree.map_leaves(lambda *ticks: torch.stack(ticks), *self._unseen))
            self._unseen.clear()

    def show(self, steps: Step) -> None:
        """Show real `[T, N]` steps, each of them once, to the normalisers and the bonuses."""
        self.agent.observe(steps)
        self.vitals.see_steps(steps)
        if self.bonuses is not None:
            self.bonuses.explorer.observe(steps)

    def learn(self, batches: Iterable[Any]) -> Metrics:
        """Update the agent on each batch, and return the mean of its metrics."""
        agent = self.agent
        totals: dict[str, Any] = {}
        # An agent need not report every metric in every update: a delayed actor has no loss in between.
        counts: dict[str, int] = {}
        with agent.learning(), agent.in_precision(), torch.enable_grad():
            for batch in batches:
                agent.follow(self.status)
                for name, value in self._update(batch).items():
                    value = value.detach() if isinstance(value, torch.Tensor) else value
                    # A new tensor from the start, since the next replay overwrites a graph's results.
                    totals[name] = totals.get(name, 0) + value
                    counts[name] = counts.get(name, 0) + 1
                self.status.updates += 1
        return self.checked({name: float(total) / counts[name] for name, total in totals.items()})

    def _update(self, batch: Any) -> Metrics:
        if self.bonuses is None:
            return self.agent.update(batch) or {}
        rewarded, metrics = self.bonuses.added_to(batch)
        metrics |= self.agent.update(rewarded) or {}
        if isinstance(batch, Transitions):
            batch.error = rewarded.error
        return metrics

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
        return attribute_state(self, skip=("env", "agent", "learns_between_episodes")) | {
            "_unseen": [vars(step) for step in self._unseen]
        }

    def load_state_dict(self, state: State) -> None:
        load_attribute_state(self, state)
        self._unseen = [tree.to_device(Step(**step), self.env.spec.device) for step in state["_unseen"]]


def config_of(agent: Agent, kind: type[Config], flow: str) -> Config:
    if not isinstance(agent.config, kind):
        raise ReverieError(
            f"The {flow} flow cannot train {type(agent).__name__}: it needs a {kind.__name__}."
        )
    return agent.config

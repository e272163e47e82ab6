"""Learn from recorded steps alone. The env gives its spaces, and is never stepped."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reverie.agents.base import Agent
from reverie.agents.bc import BCConfig
from reverie.agents.memory import sequences_for
from reverie.compile.control import until
from reverie.core.protocols import Env, State
from reverie.core.records import Metrics, Transitions
from reverie.flows.base import Flow, config_of
from reverie.flows.demos import store_demos
from reverie.storage.replay import Replay
from reverie.storage.trajectories import Trajectory, assign_to_slots, most_rows

UPDATES_A_CYCLE = 50
# More slots only fill the replay sooner.
MOST_SLOTS = 64


class Offline(Flow):
    """With no real step to count, the run's `steps` count the updates."""

    is_offline = True

    def __init__(self, env: Env, agent: Agent) -> None:
        self.config = config_of(agent, BCConfig, "offline")
        super().__init__(env, agent)
        self.shape = (1, 1)

    def take_demos(self, trajectories: Sequence[Trajectory]) -> None:
        slots = min(len(trajectories), MOST_SLOTS)
        self._make_room(slots, most_rows(assign_to_slots(trajectories, slots)))
        store_demos(self, trajectories)

    def advance(self) -> Metrics | None:
        return self._run_cycle(lambda: self.graphs.loop(self._learn))

    def load_state_dict(self, state: State) -> None:
        self._make_room(*state["shape"])
        super().load_state_dict(state)

    def _learn(self) -> None:
        self._report(self.learn(self._batches()))

    def _batches(self) -> Iterator[Transitions]:
        counters = self._counters
        for _ in until(lambda: counters.paused | (counters.steps % UPDATES_A_CYCLE == 0)):
            yield self._sample(self.config.batch_size)
            counters.steps += 1

    def _sample(self, n: int) -> Transitions:
        if self._sequences is None:
            return self.storage.sample(n)
        return self._sequences.sample(replay=self.storage, n=n)

    def _make_room(self, slots: int, rows: int) -> None:
        self.shape = (slots, rows)
        spec = replace(self.env.spec, num_envs=slots)
        self.storage = self.collector.storage = Replay(spec, capacity=slots * rows)
        self._sequences = sequences_for(self.agent, self.storage)

"""Learn from recorded steps alone. The env gives its spaces, and is never stepped."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reverie.agents.base import Agent
from reverie.agents.bc import BCConfig
from reverie.agents.memory import sequences_for
from reverie.compile.control import until
from reverie.core.errors import ReverieError
from reverie.core.protocols import Env, State
from reverie.core.records import Metrics, Transitions
from reverie.flows.base import Flow
from reverie.flows.demos import store_demos
from reverie.storage.replay import Replay
from reverie.storage.trajectories import Trajectory, digest_of, replay_for

UPDATES_A_CYCLE = 50
ONLINE_OPTIONS = {"prioritized": False, "intrinsic": "none", "storage": "replay"}


class Offline(Flow):
    """With no real step to count, the run's `steps` count the updates."""

    is_offline = True

    def __init__(self, env: Env, agent: Agent) -> None:
        self._check_agent(agent)
        super().__init__(env, agent)
        self.config = config = agent.unwrapped.config
        self.shape = (1, 1)
        for name, usual in ONLINE_OPTIONS.items():
            value = getattr(config, name, usual)
            if getattr(value, "name", value) != usual:
                raise ReverieError(
                    f"{name} would do nothing offline, where all the demos are drawn from evenly."
                )

        if "noise" in config.given and config.record()["noise"] != type(config)().record()["noise"]:
            raise ReverieError("noise would do nothing offline, where no action is taken.")

    def _check_agent(self, agent: Agent) -> None:
        if agent.flow != "offline":
            raise ReverieError(
                f"The offline flow cannot train {type(agent).__name__}, which would trust actions "
                "that the data lacks. Use iql, td3-bc, mpc, mbpo or bc."
            )

    @property
    def needs_rewards(self) -> bool:
        """If so, a checkpoint names the data by its hash. Those of `bc` are few, and it holds them."""
        return not isinstance(self.config, BCConfig)

    def take_demos(self, trajectories: Sequence[Trajectory]) -> None:
        spec = self.env.spec.for_storage(self.config.storage_device)
        self._use(replay_for(trajectories, spec))
        store_demos(self, trajectories)
        if self.needs_rewards:
            self.data_sha256 = digest_of(self.storage)

    def advance(self) -> Metrics | None:
        return self._run_cycle(lambda: self.graphs.loop(self._learn))

    def state_dict(self) -> State:
        state = super().state_dict()
        if self.needs_rewards:
            del state["storage"]
        return state

    def load_state_dict(self, state: State) -> None:
        if not self.needs_rewards:
            slots, rows = state["shape"]
            self._use(Replay(replace(self.env.spec, num_envs=slots), capacity=slots * rows))
        elif state["data_sha256"] != self.data_sha256:
            raise ReverieError(
                f"The demos have changed: this run learned from those with the hash {state['data_sha256']}. "
                "Pass those as demos, or start a new run from this one with init_from."
            )
        super().load_state_dict(state)

    def _learn(self) -> None:
        self._report(self.learn(self._batches()))

    def _batches(self) -> Iterator[Transitions]:
        counters = self._counters
        for _ in until(lambda: counters.paused | (counters.steps % UPDATES_A_CYCLE == 0)):
            yield self._sample(self.config.batch_size)
            counters.steps += 1

    def _sample(self, n: int) -> Transitions:
        n_step = getattr(self.config, "n_step", 1)
        if self._sequences is None:
            return self.storage.sample(n, n_step)
        return self._sequences.sample(replay=self.storage, n=n, n_step=n_step)

    def _use(self, replay: Replay) -> None:
        self.shape = (replay.spec.num_envs, replay.held)
        self.storage = self.collector.storage = replay
        self._sequences = sequences_for(self.agent, replay)

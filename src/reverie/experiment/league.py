"""Self-play against the learner itself and a pool of its past selves."""

import copy
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from reverie.agents.base import Agent
from reverie.agents.capturing import attach_graphs
from reverie.agents.memory import acting_spec
from reverie.core import players
from reverie.core.files import write_text, writing
from reverie.core.protocols import State
from reverie.core.ratings import ratings
from reverie.core.records import Metrics, Spec
from reverie.core.seeding import child_seed
from reverie.core.status import Status, next_multiple
from reverie.envs.opponents import Opponent, OwnView
from reverie.experiment.policy_file import save_policy
from reverie.experiment.recipe import build_agent
from reverie.experiment.run_config import RunConfig
from reverie.flows.hooks import Hook
from reverie.nets.policy_state import load_policy_state_dict, policy_state_dict

# Copies of the agent. A game keeps its opponent to the end, so a few are in play at once.
STAND_INS = 4
SNAPSHOTS_IN_A_RUN = 40
# So that a snapshot which is always beaten is still met, and forgetting how is noticed.
LEAST_WEIGHT = 0.01
RATED_PERIODS = 100
SELF = -1
SNAPSHOT_NAME = re.compile(r"step-([0-9]{12})\.safetensors")


@dataclass
class Snapshot:
    steps: int
    weights: State
    games: float = 0.0
    """The learner's against it. With each new snapshot, the earlier ones count half as much."""
    score: float = 0.0

    @property
    def priority(self) -> float:
        """Prioritised fictitious self-play (Vinyals et al. 2019): the square of what the learner concedes."""
        return (1 - (self.score + 0.5) / (self.games + 1)) ** 2 + LEAST_WEIGHT


class League(Hook):
    """Each round of games, as many as are played at once, has one opponent."""

    def __init__(self, learner: Agent, seated: Spec, config: RunConfig, status: Status) -> None:
        self._learner = learner
        self._config = config
        self._status = status
        self._every = config.league_every or max(
            (config.steps or learner.default_steps) // SNAPSHOTS_IN_A_RUN, 1
        )
        # The last one holds a snapshot while it is written to a file.
        *self._stand_ins, self._spare = (self._copy_of_learner() for _ in range(STAND_INS + 1))
        seats = players.seats_of(seated)
        self.opponents = [
            Opponent(OwnView(each, acting_spec(each), seats), seated) for each in self._stand_ins
        ]
        self._written: set[int] = set()
        self.pool: list[Snapshot] = []
        self.periods: deque[dict[str, Any]] = deque(maxlen=RATED_PERIODS)
        """After each snapshot: its `steps`, and the learner's `results` against each, as games and score."""
        self.holds = [SELF] * STAND_INS
        """For each stand-in, the steps of the snapshot that it plays."""
        self.in_play = 0
        self.games_left = 0
        self.rounds = 0
        self.rating = 0.0

    def _copy_of_learner(self) -> Agent:
        learner = self._learner
        agent = build_agent(type(learner), learner.spec, learner.config, self._config.seed)
        attach_graphs(agent)
        return agent

    def draw(self, busy: set[int]) -> int:
        if not self.pool or self._status.steps >= next_multiple(self.pool[-1].steps, self._every):
            self._take_snapshot()
        free = [index for index in range(STAND_INS) if index not in busy]
        if self.games_left <= 0 and free:
            self._begin_round(free[0])
        self.games_left -= 1
        return self.in_play

    def note(self, opponent: int, outcome: int) -> None:
        score = (1 + outcome) / 2
        for snapshot in self.pool:
            if snapshot.steps == self.holds[opponent]:
                snapshot.games += 1
                snapshot.score += score
                games, total = self.periods[-1]["results"].get(snapshot.steps, (0, 0.0))
                self.periods[-1]["results"][snapshot.steps] = (games + 1, total + score)

    def _begin_round(self, stand_in: int) -> None:
        generator = np.random.default_rng(child_seed(self._config.seed, "league", self.rounds))
        if generator.random() < self._config.league_self_play:
            self.holds[stand_in], weights = SELF, policy_state_dict(self._learner)
        else:
            priorities = np.array([snapshot.priority for snapshot in self.pool])
            chosen = self.pool[generator.choice(len(self.pool), p=priorities / priorities.sum())]
            self.holds[stand_in], weights = chosen.steps, chosen.weights
        self._stand_ins[stand_in].load_state_dict(weights, strict=False)
        self.rounds += 1
        self.in_play = stand_in
        self.games_left = self._learner.spec.num_envs

    def _take_snapshot(self) -> None:
        for snapshot in self.pool:
            snapshot.games /= 2
            snapshot.score /= 2
        steps = self._status.steps
        self.pool.append(Snapshot(steps, copy.deepcopy(policy_state_dict(self._learner))))
        self.periods.append({"steps": steps, "results": {}})
        while len(self.pool) > self._config.league_size:
            # The pool stays spread over the whole run: the one that leaves the smallest gap goes.
            pool = self.pool
            gaps = [after.steps - before.steps for before, after in zip(pool, pool[2:], strict=False)]
            del pool[1 + gaps.index(min(gaps))]
        self.rating = self.ratings()[steps]

    def ratings(self) -> dict[int, float]:
        """Of the pool, by steps, above the first snapshot. Each period's learner is a common opponent."""
        periods = list(self.periods)
        met = {steps for period in periods for steps in (period["steps"], *period["results"])}
        snapshots = sorted(met | {snapshot.steps for snapshot in self.pool})
        place = {steps: len(periods) + index for index, steps in enumerate(snapshots)}
        scores = np.zeros((len(periods) + len(place),) * 2)
        for learner, period in enumerate(periods):
            for steps, (games, score) in period["results"].items():
                scores[learner, place[steps]] += score
                scores[place[steps], learner] += games - score
        # Neighbours in time count as having drawn once, which rates those that have not played yet.
        order = sorted(
            [
                *((steps, 0, at) for steps, at in place.items()),
                *((period["steps"], 1, at) for at, period in enumerate(periods)),
            ]
        )
        for (*_, before), (*_, after) in pairwise(order):
            scores[[before, after], [after, before]] += 0.5
        rated = ratings(scores)
        return {each.steps: float(rated[place[each.steps]] - rated[len(periods)]) for each in self.pool}

    def take_metrics(self) -> Metrics:
        return {"rating": self.rating} if self.pool else {}

    def write(self, folder: Path, settings: dict[str, Any]) -> None:
        """The pool as policy files, and `ratings.csv`. A snapshot that has left the pool goes."""
        if not self.pool:
            return
        with writing(folder):
            folder.mkdir(exist_ok=True)
        names = {snapshot.steps: f"step-{snapshot.steps:012d}.safetensors" for snapshot in self.pool}
        for snapshot in self.pool:
            if snapshot.steps not in self._written:
                load_policy_state_dict(self._spare, snapshot.weights)
                # The first snapshot is older than the learner's knowledge of this.
                self._spare.took_masks = self._learner.took_masks
                save_policy(folder / names[snapshot.steps], self._spare, settings, snapshot.steps)
                self._written.add(snapshot.steps)
        lines = [f"{names[steps]},{steps},{round(rating)}\n" for steps, rating in self.ratings().items()]
        write_text(folder / "ratings.csv", "".join(["file,steps,rating\n", *lines]))
        for file in folder.iterdir():
            if SNAPSHOT_NAME.fullmatch(file.name) and file.name not in names.values():
                with suppress(OSError):
                    file.unlink()

    def state_dict(self) -> State:
        counts = {
            name: getattr(self, name) for name in ("holds", "in_play", "games_left", "rounds", "rating")
        }
        return counts | {
            "pool": [vars(snapshot) for snapshot in self.pool],
            "periods": list(self.periods),
            "stand_ins": [policy_state_dict(each) for each in self._stand_ins],
        }

    def load_state_dict(self, state: State) -> None:
        self.holds, self.in_play = list(state["holds"]), state["in_play"]
        self.games_left, self.rounds, self.rating = state["games_left"], state["rounds"], state["rating"]
        self.pool = [Snapshot(**snapshot) for snapshot in state["pool"]]
        self.periods = deque(state["periods"], maxlen=RATED_PERIODS)
        for stand_in, weights in zip(self._stand_ins, state["stand_ins"], strict=True):
            load_policy_state_dict(stand_in, weights)

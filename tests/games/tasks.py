"""Small PettingZoo envs whose answers are known."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

TIC_TAC_TOE = "pettingzoo/classic/tictactoe-v3"
SMALL = {"preset": "none", "rollout_steps": 64, "batch_size": 32, "epochs": 2, "hidden": [16], "quiet": True}


class Nim(AECEnv):
    """Take one to three sticks, and the last one wins. A heap that 4 divides is lost for whoever moves.

    The winner gets 1 and the loser `for_losing`.
    """

    metadata: ClassVar = {"name": "nim", "render_fps": 2}

    def __init__(self, heap=None, for_losing=-1.0, render_mode=None):
        super().__init__()
        self.possible_agents = ["first", "second"]
        self.first_heap, self.for_losing = heap, for_losing

    def observation_space(self, agent):
        return Discrete(12)

    def action_space(self, agent):
        return Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.heap = self.first_heap or int(self.random.choice([5, 6, 7, 9, 10, 11]))
        self.agents = list(self.possible_agents)
        self.agent_selection = "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self._show_masks()

    def observe(self, agent):
        return self.heap

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action <= self.heap
        self.heap -= action
        self.agent_selection = "second" if mover == "first" else "first"
        if not self.heap:
            self.rewards = {mover: 1.0, self.agent_selection: self.for_losing}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        return self._show_masks()

    def render(self):
        return np.full((8, 8, 3), 20 * self.heap, np.uint8)

    def _show_masks(self):
        self.infos = {agent: {"action_mask": np.arange(1, 4) <= self.heap} for agent in self.agents}


def perfect_nim(heap):
    return heap % 4 or 1


def takes_one(heap):
    return 1


class Steps(ParallelEnv):
    """A subclass has `spaces`, by agent, and writes `draw` and `pay`."""

    metadata: ClassVar = {"name": "steps"}
    LENGTH = 3

    def __init__(self):
        self.possible_agents = list(self.spaces)

    def observation_space(self, agent):
        return self.spaces[agent][0]

    def action_space(self, agent):
        return self.spaces[agent][1]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.elapsed = list(self.possible_agents), 0
        self.seen = self.draw()
        return self.seen, self.infos()

    def step(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in self.agents)
        rewards = self.pay(actions)
        self.elapsed += 1
        self.seen = self.draw()
        ended, cut = (dict.fromkeys(self.agents, each) for each in (self.elapsed == self.LENGTH, False))
        infos = self.infos()
        self.agents = [] if self.elapsed == self.LENGTH else self.agents
        return self.seen, rewards, ended, cut, infos

    def infos(self):
        return {agent: {} for agent in self.agents}


class Opposites(Steps):
    """Each sees its own number. One is paid for naming its sign, and the other for the opposite."""

    spaces: ClassVar = dict.fromkeys(["yes_0", "no_0"], (Box(-1, 1, (1,)), Discrete(2)))

    def draw(self):
        return {agent: self.random.uniform(-1, 1, 1).astype(np.float32) for agent in self.agents}

    def pay(self, actions):
        is_right = {agent: actions[agent] == (self.seen[agent][0] > 0) for agent in self.agents}
        return {agent: float(is_right[agent] != agent.startswith("no")) for agent in self.agents}


class Agreeing(Opposites):
    spaces: ClassVar = dict.fromkeys(["yes_0", "yes_1"], (Box(-1, 1, (1,)), Discrete(2)))


class WithState(Opposites):
    state_space = Box(0, 9, (1,))

    def state(self):
        return np.array([self.elapsed + 5], np.float32)


class Crew(Steps):
    """A pilot steers to a number, and two gunners each name a lit lamp. Lamp 0 is forbidden. At best 3."""

    spaces: ClassVar = {
        "pilot": (Box(-1, 1, (1,)), Box(-1, 1, (1,))),
        "gunner_0": (Discrete(3, start=1), Discrete(4)),
        "gunner_1": (Discrete(3, start=1), Discrete(4)),
    }

    def draw(self):
        lamps = {agent: int(self.random.integers(1, 4)) for agent in self.agents[1:]}
        return {"pilot": self.random.uniform(-0.8, 0.8, 1).astype(np.float32), **lamps}

    def pay(self, actions):
        assert actions["gunner_0"] and actions["gunner_1"]
        hits = {agent: float(actions[agent] == self.seen[agent]) for agent in self.agents[1:]}
        return {"pilot": 1 - float(abs(actions["pilot"] - self.seen["pilot"])[0]), **hits}

    def infos(self):
        return {"pilot": {}, **{agent: {"action_mask": [0, 1, 1, 1]} for agent in self.possible_agents[1:]}}


class Pushing(Opposites):
    spaces: ClassVar = dict.fromkeys(["left", "right"], (Box(-1, 1, (1,)), Box(-1, 1, (1,))))

    def pay(self, actions):
        lead = float(actions["left"][0] - actions["right"][0])
        return {"left": lead, "right": -lead}


class Seats(Steps):
    """Of three seats only two are taken. Each pays its action, in one step."""

    spaces: ClassVar = dict.fromkeys("abc", (Discrete(1), Discrete(3, start=1)))
    LENGTH = 1

    def draw(self):
        self.agents = ["a", "b"]
        return dict.fromkeys(self.agents, 0)

    def pay(self, actions):
        return {agent: -float(actions[agent]) for agent in self.agents}


class Lottery(Seats):
    """One of three wins, whatever they do."""

    def draw(self):
        return dict.fromkeys(self.agents, 0)

    def pay(self, actions):
        return dict(zip(self.agents, self.random.permutation([1.0, 0.0, 0.0]), strict=True))

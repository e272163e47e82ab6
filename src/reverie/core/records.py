"""The records that envs, policies and storages hand each other."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor
from torch.utils._pytree import register_dataclass

from reverie.core import tree
from reverie.core.tree import Tree

Metrics = dict[str, Tensor | float]
# Begins the names of the extras in which a storage keeps episodic bonuses.
EPISODIC = "episodic/"
# Likewise for the states of an on-policy agent's memories.
REMEMBERED = "memory/"


@dataclass(kw_only=True, frozen=True)
class Spec:
    """What an env is. The spaces describe one slot."""

    observation_space: Space
    action_space: Space
    num_envs: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    frame_stack: int = 1
    """Above 1, each observation leaf starts with this many frames, oldest first."""
    frame_padding: Literal["repeat", "zero"] = "repeat"
    """What stands in a stack before an episode's first frame."""
    action_history: int = 0
    """Above 0, the observation is a Dict whose "action_history" holds this many actions, and no frames."""
    history_made_dict: bool = False
    """Whether the env's own observation is no Dict, and lies under the key "observation" beside those."""
    players: tuple[str, ...] = ()
    """The names of an env's agents, if it has several. A game is so many slots in a row, in this order."""
    kinds: tuple[str, ...] = ()
    """If the players' spaces differ, the spaces here are Dicts of them all. This is each player's key."""
    added_keys: tuple[str, ...] = ()
    """Those of "agent_id" and "central_state" that the observation has beside the env's own."""
    keys_made_dict: bool = False
    """As `history_made_dict`, for those keys."""
    has_separate_policies: bool = False
    """Only in a trained policy's spec."""
    unread_keys: tuple[str, ...] = ()
    """Only in a trained policy's spec: the keys that only critics read, which an env may have or lack."""
    info_keys: tuple[str, ...] = ()
    """The keys of a step's `info` that are logged and stored."""
    summed_keys: tuple[str, ...] = ()
    """Those of them that an episode counts with their sum, and not with their last value."""
    cost_key: str | None = None
    """The one of those that is the cost."""
    max_episode_steps: int | None = None
    task: str | None = None
    """The id of a native env, whose formulas the model 'known' can use."""
    goals: Any = field(default=None, compare=False, repr=False)
    """For hindsight replay: what has the `compute_reward` and `compute_terminated` of a goal env."""
    storage_device: torch.device | None = None
    """Only in the spec that a storage gets: where its observations go, if not to `device`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", torch.device(self.device))
        for name in ("info_keys", "summed_keys", "players", "kinds", "added_keys"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def for_storage(self, storage_device: str) -> "Spec":
        """As a storage is built with it, given the agent's option of that name."""
        return replace(self, storage_device=torch.device("cpu")) if storage_device == "cpu" else self


NO_INFO: dict[str, Any] = {"info_keys": (), "summed_keys": (), "cost_key": None}
"""For the spec of an env that is made from another, and reports none of its infos."""


@dataclass(kw_only=True)
class Step:
    """One tick of an env. Every leaf is `[N, ...]`, and is good until the next tick."""

    obs: Tree
    reward: Tensor
    """Summed since the slot's previous ready step; 0 when `first`."""
    cont: Tensor
    """0 at a terminal state, else 1. A model may give a probability."""
    first: Tensor
    """The episode's first observation."""
    last: Tensor
    """The episode's final observation. With `cont > 0` it is a truncation."""
    ready: Tensor
    """False while the slot resets or wants no decision. Its other fields then mean nothing."""
    info: dict[str, Tensor] = field(default_factory=dict)
    """`[N]` numbers to log and, as `action_mask`, the `[N, choices]` that are allowed next."""


def step_of(obs: Tree, first: Tensor, info: dict[str, Tensor]) -> Step:
    """All that a policy is told of a step outside training."""
    ones = torch.ones_like(first, dtype=torch.float32)
    return Step(obs=obs, reward=0 * ones, cont=ones, first=first, last=ones == 0, ready=ones > 0, info=info)


@dataclass
class Decision:
    """An action in the env's own units, and whatever the agent wants stored beside it."""

    action: Tree
    extras: dict[str, Tensor] = field(default_factory=dict)


@dataclass(kw_only=True)
class Rollout:
    """Rows in time order, `[T, N, ...]`. Row k holds a step and the decision that led to it."""

    steps: Step
    decisions: Decision
    valid: Tensor
    """Whether rows k-1 and k make a transition. Never true in row 0."""

    @property
    def most_transitions(self) -> int:
        return int(self.valid.sum())


@dataclass(kw_only=True)
class PaddedRollout(Rollout):
    """Has all the rows that its storage has room for, so that its shapes never vary."""

    @property
    def most_transitions(self) -> int:
        """The storage has two rows a decision, and the tick that fills it may bring one a slot more."""
        rows, slots = self.valid.shape
        return (rows // 2 + 1) * slots - 1


@dataclass(kw_only=True)
class History:
    """Stands for a batch of observations, each with the steps before it, for an agent with memory.

    It holds B sequences of T steps. Unless stated, a leaf is `[B * T, ...]`, one sequence after another.
    """

    obs: Tree
    previous_action: Tensor
    """As features, and zeros at an episode's start."""
    restarts: Tensor
    """`[B, T]`: the steps that do not go on from the one before. No state or gradient passes into them."""
    states: dict[str, Tensor] = field(default_factory=dict)
    """By a memory's name, what it restarts from. Without an entry, that is zeros."""
    rows: Tensor | None = None
    """The steps that it stands for, if not all. The others are only remembered."""
    last_states: dict[str, Tensor] | None = None
    """If it is a dict, each memory leaves its `[B, size]` state after the last step in it."""


@dataclass(kw_only=True)
class Moves:
    """Single steps, `[B, ...]`, as a bonus sees them."""

    obs: Tree
    action: Tree
    next_obs: Tree
    episodic: dict[str, Tensor] = field(default_factory=dict)
    """The episodic bonuses that were stored when the steps were taken."""

    def __len__(self) -> int:
        return tree.count_rows(self.action)

    def __getitem__(self, rows: slice) -> "Moves":
        return tree.map_leaves(lambda leaf: leaf[rows], self)

    @property
    def device(self) -> torch.device:
        return tree.leaves(self.action)[0].device


@dataclass(kw_only=True)
class Transitions:
    """Sampled transitions, `[B, ...]`, each with the window of up to n steps that it starts."""

    obs: Tree
    action: Tree
    reward: Tensor
    """`[B, n]`, raw. Like `cont`, it means nothing where `valid` is false."""
    cont: Tensor
    valid: Tensor
    next_obs: Tree
    """The observation of the window's last valid row."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    info: dict[str, Tensor] = field(default_factory=dict)
    action_mask: Tensor | None = None
    """What was allowed at `obs`, if the env gives masks."""
    next_action_mask: Tensor | None = None
    window: Moves | None = None
    """For the flow's bonuses: every step of every window, as `[B * n]` rows."""
    cost: Tensor | None = None
    """`[B, n]`, if the spec has a `cost_key`."""
    task_reward: Tensor | None = None
    """Where `reward` holds a bonus: the env's own, raw."""
    weight: Tensor | None = None
    """From a prioritised storage: what corrects each row for being drawn more often than others."""
    index: Tensor | None = None
    """From a prioritised storage: where it holds each row."""
    error: Tensor | None = None
    """Each row's unweighted error, which `weighted_mean` leaves for the flow to turn into a priority."""

    def weighted_mean(self, losses: Tensor, errors: Tensor) -> Tensor:
        """The mean of `[B]` losses. An agent that reduces its loss here works with `prioritized=True`."""
        if self.weight is None:
            return losses.mean()
        self.error = errors.detach()
        return (self.weight * losses).mean()


@dataclass(kw_only=True)
class Prediction:
    """A model's guess at what follows a state and an action."""

    state: Tree
    reward: Tensor
    cont: Tensor
    """The chance that the episode goes on."""


for _record in (Step, Decision, Rollout, PaddedRollout, History, Moves, Transitions, Prediction):
    register_dataclass(_record)

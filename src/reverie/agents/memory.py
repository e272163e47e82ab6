"""What an agent needs to have a memory, and critics that see more than its policy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from gymnasium.spaces import Dict
from torch import Tensor, nn

from reverie.agents.base import Agent, OnPolicyConfig
from reverie.core import action_history, spaces
from reverie.core.errors import ReverieError, unknown, warn
from reverie.core.graphs import EAGER, Graphs
from reverie.core.options import Options, option
from reverie.core.parts import Part, part
from reverie.core.players import CENTRAL_STATE
from reverie.core.records import REMEMBERED, Decision, History, Rollout, Spec, Step
from reverie.core.tree import Tree
from reverie.nets.actions import ActionFeatures
from reverie.nets.encoders import Encoding, Selection, build_acting_and_critic_encoders
from reverie.nets.memory import MEMORIES, Recurrent
from reverie.storage.rollout import RolloutRows, SingleRows
from reverie.storage.sequences import Chunks, ReplayedSequences, check_gives_sequences


class MemoryOptions(Options):
    memory: Part = part("none", MEMORIES, "A recurrent cell between the encoder and the heads.")
    sequence_length: int = option(
        16, "With memory: consecutive steps that are learned from together.", low=2, high=4096
    )


class ReplayedMemoryOptions(Options):
    memory: Part = MemoryOptions.memory
    sequence_length: int = MemoryOptions.sequence_length
    burn_in: int = option(8, "With memory: earlier steps that warm it up for a sequence.", low=0, high=4096)


class SequenceOptions(Options):
    """For an agent whose own model is its memory."""

    sequence_length: int = option(
        16, "Consecutive replayed steps that are learned from together.", low=2, high=4096
    )
    burn_in: int = option(3, "Earlier steps that warm its state up for a sequence.", low=0, high=4096)


class CriticOptions(Options):
    critic_only: tuple[str, ...] = option((), "Keys of a Dict observation that only the critics see.")
    critic: Literal["own", "central"] = option(
        "own", "central: with several agents, the critics also see the env's state(), or all observations."
    )

    def __init__(self, /, **given: Any) -> None:
        super().__init__(**given)
        if self.critic == "central" and CENTRAL_STATE not in self.critic_only:
            super().__init__(**self.given | {"critic_only": (*self.critic_only, CENTRAL_STATE)})


def has_memory(config: Any) -> bool:
    """An agent of a user's may have an option of the same name."""
    is_chosen = isinstance(config, MemoryOptions | ReplayedMemoryOptions) and bool(config.memory.members)
    return is_chosen or isinstance(config, SequenceOptions)


def critic_keys(config: Any) -> tuple[str, ...]:
    return config.critic_only if isinstance(config, CriticOptions) else ()


def acting_spec(agent: Agent) -> Spec:
    """The agent's spec without the keys that only its critics read."""
    hidden = critic_keys(agent.unwrapped.config)
    return replace(
        agent.spec, observation_space=spaces.without(agent.spec.observation_space, hidden), unread_keys=hidden
    )


def sequences_for(agent: Agent, storage: Any) -> ReplayedSequences | None:
    """What draws the agent's batches from a replay, if it has a memory."""
    if not has_memory(agent.config):
        return None
    check_gives_sequences(storage)
    length, burn_in = agent.config.sequence_length, agent.config.burn_in
    if storage.held <= length and agent.flow != "offline":
        raise ReverieError(
            f"The replay holds {storage.held:,} steps of each slot, which is no sequence of {length}. "
            "Raise storage.capacity, or lower sequence_length or num_envs."
        )
    return ReplayedSequences(agent.spec, length, burn_in)


class RememberingAgent(Agent):
    """An agent with the option `memory`. A subclass has a `network`, and writes `decide` in place of `act`.

    With a memory, each `obs` that it is given is a `History`, which `inputs` and its encoders take as they
    take observations. So acting and the losses are written once, for both.
    """

    memory_defaults: ClassVar[dict[str, Any]] = {}
    """The defaults that differ with a memory, since the steps of a sequence are much alike."""
    network: Any

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        if critic_keys(config) == ("none",) and "none" not in (spaces.children(spec.observation_space) or ()):
            config = config.replace(critic_only=())
        _check_critic_keys(spec, critic_keys(config))
        if has_memory(config):
            config = _fitted_to_sequences(spec, config, cls.memory_defaults)
        else:
            _warn_of_idle_options(config)
        return super().resolve_config(spec, config)

    def __init__(self, spec: Spec, config: Any = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.inputs.optional_keys = critic_keys(config)
        self._remembers = has_memory(config)
        self._stores_states = self._remembers and isinstance(config, OnPolicyConfig)
        self.encoding = config.encoder
        self.dealer = SingleRows()
        action_size = 0
        if self._remembers:
            self.previous_action = ActionFeatures(spec.action_space)
            self.dealer = Chunks(config.sequence_length, self.previous_action)
            action_size = self.previous_action.size
        if (self._remembers and not isinstance(config, SequenceOptions)) or critic_keys(config):
            around = {"memory": config.memory, "action_size": action_size, "critic_only": critic_keys(config)}
            self.encoding = Encoding(**vars(config.encoder), **around)

    def build_encoders(self, count: int = 1) -> tuple[Sequence[nn.Module], int]:
        if not isinstance(self.encoding, Encoding):
            return super().build_encoders(count)
        encoders, features = build_acting_and_critic_encoders(self.encoding, self.inputs.space, count == 1)
        return encoders, features[0]

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        """As `act`, with the carry of `initial_noise`."""
        raise NotImplementedError

    def state_sizes(self) -> dict[str, int]:
        return {name: each.memory.state_size for name, each in self._memories.items()}

    def initial_noise(self, n: int) -> Tree:
        return {}

    def initial(self, n: int) -> Tree:
        states = {name: torch.zeros(n, size) for name, size in self.state_sizes().items()}
        if not self._remembers:
            return self.initial_noise(n)
        action = torch.zeros(n, self.previous_action.size)
        return {"states": states, "action": action, "noise": self.initial_noise(n)}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        if not self._remembers:
            return self.decide(step, carry, explore=explore)
        history = self.history(step, carry)
        states: dict[str, Tensor] = {}
        history.last_states = states
        decision, noise = self.decide(replace(step, obs=history), carry["noise"], explore=explore)
        extras = decision.extras
        if self._stores_states and explore and all(key in step.obs for key in self.inputs.optional_keys):
            for name in self._memories.keys() - states.keys():
                self._memories[name](self.inputs(history))
            extras = extras | {REMEMBERED + name: state for name, state in states.items()}
        action = self.previous_action(decision.action)
        carry = {"states": carry["states"] | states, "action": action, "noise": noise}
        return Decision(decision.action, extras), carry

    def follow(self, step: Step, carry: Tree, action: Tree) -> Tree:
        """The carry after a step in which someone else chose the `action`."""
        if not self._remembers:
            return carry
        return self.act(step, carry, explore=False)[1] | {"action": self.previous_action(action)}

    def history(self, step: Step, carry: Tree) -> Tree:
        """What its networks take for this step: with a memory, a sequence of one step for each slot."""
        if not self._remembers:
            return step.obs
        first = step.first.unsqueeze(1)
        return History(
            obs=step.obs,
            previous_action=torch.where(first, 0.0, carry["action"]),
            restarts=torch.ones_like(first),
            states={name: torch.where(first, 0.0, state) for name, state in carry["states"].items()},
        )

    def rows_of(self, rollout: Rollout, graphs: Graphs = EAGER) -> RolloutRows:
        return RolloutRows(rollout, graphs, self.dealer)

    def update_normalizers(self, steps: Step) -> None:
        if self._stores_states:
            self.rewards.observe(steps)
        else:
            super().update_normalizers(steps)

    def finish_rollout(self, rollout: Rollout) -> None:
        """Stored states fit only the scaling that they were made with, so that moves after the update."""
        if self._stores_states:
            with torch.no_grad():
                self.inputs.observe(rollout.steps)

    @cached_property
    def _memories(self) -> dict[str, Recurrent]:
        """Those whose states it carries. An off-policy critic's is only ever unrolled from the replay."""
        modules = list(self.network.modules())
        for name, kind, is_asked in (
            ("memory", Recurrent, self._remembers),
            ("critic_only", Selection, critic_keys(self.config)),
        ):
            if is_asked and not any(isinstance(each, kind) for each in modules):
                raise ReverieError(f"{name} needs the encoders that {type(self.network).__name__} replaces.")
        found = {each.name: each for each in modules if isinstance(each, Recurrent)}
        return {name: each for name, each in found.items() if self._stores_states or name == "policy"}


def _check_critic_keys(spec: Spec, keys: tuple[str, ...]) -> None:
    space = spec.observation_space
    if not keys:
        return
    if not isinstance(space, Dict):
        raise ReverieError(f"critic_only names keys of a Dict observation, and the env's is {space}.")
    if spec.action_history and (action_history.KEY in keys or spec.history_made_dict):
        raise ReverieError(
            "critic_only names keys of the env's own Dict, not those that action_history adds."
        )
    for key in keys:
        if key not in space.spaces:
            raise unknown("critic_only key", key, space.spaces)
    if set(keys) >= set(space.spaces) - {action_history.KEY}:
        raise ReverieError("critic_only names every key of the observation, which leaves the policy none.")


def _warn_of_idle_options(config: Any) -> None:
    for name in ("sequence_length", "burn_in"):
        if name in config.fields and getattr(config, name) != config.fields[name].default:
            warn(f"{name} does nothing without a memory. Name one, as in --memory gru.")


def _fitted_to_sequences(spec: Spec, config: Any, defaults: dict[str, Any]) -> Any:
    """A batch and a rollout grow until they hold whole sequences. A preset or a file may have sized them."""
    given = config.given
    config = config.replace(**{name: value for name, value in defaults.items() if name not in given})
    least = {"batch_size": config.sequence_length}
    if isinstance(config, OnPolicyConfig):
        least["rollout_steps"] = least["batch_size"] * spec.num_envs
    for name, size in least.items():
        value = getattr(config, name)
        if value is None or value >= size:
            continue
        if name in given:
            what = "a sequence" if name == "batch_size" else f"a sequence for each of {spec.num_envs} slots"
            warn(f"{name} is raised from {value:,} to {size:,}, to hold {what}. Or lower sequence_length.")
        config = config.replace(**{name: size})
    return config

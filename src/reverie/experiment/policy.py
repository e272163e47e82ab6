"""A trained agent, for use outside training: raw observations in, env-ready actions out."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete, Tuple
from torch import Tensor, nn

from reverie.agents.base import Agent
from reverie.agents.capturing import attach_graphs
from reverie.agents.memory import acting_spec, has_memory
from reverie.agents.mpc import MPC
from reverie.agents.team import Team
from reverie.core import masks, players, spaces, tree
from reverie.core.devices import in_fp32
from reverie.core.errors import NonFiniteError, ReverieError, unknown, warn
from reverie.core.graphs import EAGER
from reverie.core.records import Decision, Spec, Step, step_of
from reverie.core.tree import Tree, find_non_finite
from reverie.envs.mask_sources import NAMES
from reverie.experiment.player import Player
from reverie.nets.policy_state import policy_state_dict

MASK_HINT = (
    "This policy was trained with the env's action masks, and learned nothing about forbidden actions. "
    "Pass the mask as action_mask=, or action_mask=None for a step that has none."
)


class TrainedPolicy:
    """What `load` returns and a `Run` holds. It is also a `Policy`, so a `Collector` can drive it."""

    def __init__(
        self, agent: Agent, settings: dict[str, Any], *, from_hub: bool = False, file: Path | None = None
    ) -> None:
        self._file = file
        """Where it is stored."""
        self.from_hub = from_hub
        self.agent = agent.eval()
        self.graphs = attach_graphs(agent) if agent.graphs is EAGER else agent.graphs
        self.spec = acting_spec(agent)
        own_spec = players.as_given(self.spec)
        self._given_space = own_spec.observation_space
        """Of the observations that a user passes."""
        self._remembers = has_memory(agent.unwrapped.config) or self.spec.action_history > 0
        # A planner with a cost limit remembers what it has spent.
        self._remembers |= isinstance(agent, MPC) and agent.budget is not None
        self.settings = settings
        """The settings of the run that it came from."""
        self._observed_mask = observed_mask(own_spec, settings)
        self._run_had_masks = False
        """For a policy file that does not say so itself."""
        self._seat: Tensor | None = None
        """The agent that it plays, where it has to be told."""
        self._of_agents: dict[str, TrainedPolicy] = {}

    def predict(
        self, obs: Any, *, deterministic: bool = True, action_mask: Any = ..., agent: Any = None
    ) -> Any:
        """The action for one observation, or for each of a batch. With `frame_stack`, pass the stack.

        A mask in `obs["action_mask"]` is obeyed. If training had its masks from elsewhere, `action_mask` is
        required; None allows everything. A policy with `memory` or `action_history` needs `player()`.
        With `agent_ids` or separate policies, `agent` names whose action it is.
        """
        if (own := self._of_agent(agent)) is not self:
            return own.predict(obs, deterministic=deterministic, action_mask=action_mask)
        if self._remembers:
            raise ReverieError(
                "This policy remembers earlier steps, and predict would not. Use player = policy.player(), "
                "then player.reset() for each episode and player.predict(obs) for each step."
            )
        batch, single = self._as_batch(obs)
        info = self._as_info(action_mask, batch, single)
        first = torch.ones(tree.count_rows(batch), dtype=torch.bool, device=self.spec.device)
        action, _ = self._decide(
            step_of(self._as_read(batch), first, info), self.initial(len(first)), deterministic
        )
        return self._for_env(action, single)

    def player(self, *, deterministic: bool = True, agent: Any = None) -> Player:
        """Plays episodes of one env or a batch. It keeps memory and past actions, and takes single frames.

        Call its `reset()` when an episode starts, then `predict(obs, action_mask=)` for each observation.
        In a batch, `reset(where)` takes a true or false for each env.
        """
        return Player(self._of_agent(agent), deterministic)

    def initial(self, n: int) -> Tree:
        return tree.to_device(self.agent.initial(n), self.spec.device)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        return self.agent.act(step, carry, explore=explore)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The agent's weights and normalisers, without its optimisers and target networks."""
        state = policy_state_dict(self.agent)
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}

    def _of_agent(self, agent: Any) -> "TrainedPolicy":
        """The policy that plays one of the env's agents, from that agent's own observations."""
        names = self.spec.players
        if agent is not None and str(agent) not in names:
            raise unknown("agent", str(agent), names, "" if names else "This policy knows no agents' names.")
        is_told = players.AGENT_ID in self.spec.added_keys and len(names) > 1
        if not (isinstance(self.agent, Team) or is_told) or (agent is None and self._seat is not None):
            return self
        if agent is None:
            raise ReverieError(
                f"This policy plays each agent in its own way. Name one as agent: {', '.join(names)}."
            )
        name = str(agent)
        if name not in self._of_agents:
            if isinstance(self.agent, Team):
                (member,) = [each for each in self.agent.members.values() if name in each.spec.players]
                own = TrainedPolicy(member, self.settings, from_hub=self.from_hub)._of_agent(name)
            else:
                own = copy.copy(self)
                own._seat = torch.tensor(names.index(name), device=self.spec.device)
            self._of_agents[name] = own
        return self._of_agents[name]

    def _as_read(self, obs: Tree) -> Tree:
        """With the agent's id, if training added one."""
        seat = torch.tensor(0, device=self.spec.device) if self._seat is None else self._seat
        return players.as_acting(self.spec, obs, seat)

    def _as_batch(self, obs: Any, frames: bool = False) -> tuple[Tree, bool]:
        """The observation as tensors with a batch axis, and whether that axis was added."""
        space = self._given_space
        arrays = spaces.to_arrays(space, obs)
        batch_shapes = set()
        for path, leaf in spaces.leaves(space):
            array = spaces.at(arrays, path)
            name = spaces.label("The observation", path)
            expected = spaces.shape_of(leaf)[frames:]
            extra = array.ndim - len(expected)
            if extra not in (0, 1) or array.shape[extra:] != expected or array.size == 0:
                stacked = self.spec.frame_stack > 1 and not frames
                hint = " That is a stack of frames; player() takes single ones." if stacked else ""
                raise ReverieError(
                    f"{name} has the shape {array.shape}, but the policy takes {expected}.{hint}"
                )
            if isinstance(leaf, Discrete | MultiDiscrete):
                spaces.check_choices(leaf, array.reshape(-1, *[1] * frames, *expected), name)
            batch_shapes.add(array.shape[:extra])
        if len(batch_shapes) > 1:
            raise ReverieError(f"The observation's parts disagree on the batch: {sorted(batch_shapes)}.")
        single = batch_shapes == {()}
        batch = spaces.map_space(
            lambda _, array: torch.from_numpy(array[None] if single else array), space, arrays
        )
        if fault := find_non_finite({"observation": batch}, ""):
            raise NonFiniteError(f"The {fault[0]} holds {fault[2]}.")
        return tree.to_device(batch, self.spec.device), single

    @property
    def _needs_mask(self) -> bool:
        """Whether training obeyed masks that the observation does not hold."""
        return self._observed_mask is None and (self._run_had_masks or self.agent.took_masks)

    def _as_info(self, action_mask: Any, batch: Tree, single: bool) -> dict[str, torch.Tensor]:
        if action_mask is ... and self._needs_mask:
            if self.agent.took_masks:
                raise ReverieError(MASK_HINT)
            # A stored policy goes on acting as it did.
            warn(MASK_HINT)
        if action_mask is ... or action_mask is None:
            return {} if self._observed_mask is None else {masks.KEY: self._observed_mask(batch)}
        size = tree.count_rows(batch)
        space = self.spec.action_space
        choices = masks.Choices(space)
        if not choices.width:
            raise ReverieError(f"An action_mask needs discrete actions, but this policy's are {space}.")
        flat = masks.flat_mask(space, action_mask, () if single else (size,)).reshape(size, -1)
        mask = choices.checked(torch.from_numpy(flat), torch.ones(size, dtype=torch.bool))
        return {masks.KEY: mask.to(self.spec.device)}

    @torch.no_grad()
    def _decide(self, step: Step, carry: Tree, deterministic: bool) -> tuple[Tree, Tree]:
        with in_fp32(self.spec.device):
            decision, carry = self.act(step, carry, explore=not deterministic)
        if fault := find_non_finite(decision.action, "action"):
            raise NonFiniteError(f"The policy chose {fault[2]} as its {fault[0]}.")
        return decision.action, carry

    def _for_env(self, action: Tree, single: bool) -> Any:
        space = self.spec.action_space
        rows = tree.map_leaves(lambda leaf: leaf[0], action) if single else action
        return spaces.from_arrays(space, spaces.to_arrays(space, rows, "action"))


class ObservedMask(nn.Module):
    """Reads the mask from `obs["action_mask"]`. Of a stack of frames, the newest has it."""

    def __init__(self, spec: Spec, sizes: dict[spaces.Path, int]) -> None:
        super().__init__()
        self.sizes = sizes
        """The leaves that make up the mask, in its order, and their numbers in one frame."""
        self.counts = masks.choice_counts(spec.action_space)

    def forward(self, obs: Tree) -> Tensor:
        columns = []
        for path, size in self.sizes.items():
            leaf = spaces.at(obs, path)
            columns.append(leaf.reshape(leaf.shape[0], -1)[:, -size:] != 0)
        components = torch.cat(columns, dim=1).split(self.counts, dim=1)
        # A final state, or that of a player who waits, allows nothing. There any action will do.
        return torch.cat([each | ~each.any(1, keepdim=True) for each in components], dim=1)


def observed_mask(spec: Spec, settings: Mapping[str, Any]) -> ObservedMask | None:
    """None unless the observation holds a mask of the actions, and training did not ignore masks."""
    parts = spaces.children(spec.observation_space) or {}
    leaves = dict(spaces.leaves(spec.observation_space))
    width = sum(masks.choice_counts(spec.action_space)) if settings.get("action_masks", True) else 0
    for key in [name for name in NAMES if name in parts]:
        paths = _mask_paths(spec.action_space, parts[key], (key,))
        sizes = {path: math.prod(leaves[path].shape) // spec.frame_stack for path in paths}
        if width and sum(sizes.values()) == width:
            return ObservedMask(spec, sizes)
    return None


def _mask_paths(actions: Space, mask: Space, path: spaces.Path) -> list[spaces.Path]:
    """In the order in which `masks.flat_mask` reads a nested mask."""
    parts = spaces.children(actions)
    given = spaces.children(mask)
    if given is None:
        return [path]
    if parts is None:
        pairs = [(actions, key) for key in given]
    else:
        keys = dict(zip(parts, given, strict=False)) if isinstance(mask, Tuple) else {k: k for k in given}
        wanted = [key for key in sorted(parts) if key in keys and masks.choice_counts(parts[key])]
        pairs = [(parts[key], keys[key]) for key in wanted]
    return [found for part, key in pairs for found in _mask_paths(part, given[key], (*path, key))]

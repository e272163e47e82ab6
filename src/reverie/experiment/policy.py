"""A trained agent, for use outside training: raw observations in, env-ready actions out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete, Tuple
from torch import Tensor, nn

from reverie.agents.base import Agent
from reverie.agents.capturing import attach_graphs
from reverie.core import masks, spaces, tree
from reverie.core.devices import in_fp32
from reverie.core.errors import NonFiniteError, ReverieError, warn
from reverie.core.graphs import EAGER
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree, find_non_finite
from reverie.envs.mask_sources import NAMES
from reverie.envs.wrappers import push_frame
from reverie.nets.policy_state import policy_state_dict

MASK_HINT = (
    "This policy was trained with the env's action masks, and learned nothing about forbidden actions. "
    "Pass the mask as action_mask=, or action_mask=None for a step that has none."
)


class TrainedPolicy:
    """What `load` returns and a `Run` holds. It is also a `Policy`, so a `Collector` can drive it."""

    def __init__(self, agent: Agent, settings: dict[str, Any], *, from_hub: bool = False) -> None:
        self.from_hub = from_hub
        self.agent = agent.eval()
        self.graphs = attach_graphs(agent) if agent.graphs is EAGER else agent.graphs
        self.spec = agent.spec
        self.settings = settings
        """The settings of the run that it came from."""
        self._observed_mask = observed_mask(agent.spec, settings)
        self._run_had_masks = False
        """For a policy file that does not say so itself."""

    def predict(self, obs: Any, *, deterministic: bool = True, action_mask: Any = ...) -> Any:
        """The action for one observation, or for each of a batch. With `frame_stack`, pass the stack.

        A mask in `obs["action_mask"]` is obeyed. If training had its masks from elsewhere, `action_mask` is
        required; None allows everything.
        """
        batch, single = self._as_batch(obs)
        info = self._as_info(action_mask, batch, single)
        action, _ = self._decide(batch, info, self.initial(tree.count_rows(batch)), True, deterministic)
        return self._for_env(action, single)

    def player(self, *, deterministic: bool = True) -> "Player":
        """Plays one episode at a time, with memory. It takes single frames.

        Call its `reset()` when an episode starts, then `predict(obs, action_mask=)` for each observation.
        """
        return Player(self, deterministic)

    def initial(self, n: int) -> Tree:
        return tree.to_device(self.agent.initial(n), self.spec.device)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        return self.agent.act(step, carry, explore=explore)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The agent's weights and normalisers, without its optimisers and target networks."""
        state = policy_state_dict(self.agent)
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}

    def _as_batch(self, obs: Any, frames: bool = False) -> tuple[Tree, bool]:
        """The observation as tensors with a batch axis, and whether that axis was added."""
        space = self.spec.observation_space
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
    def _decide(
        self, batch: Tree, info: dict[str, torch.Tensor], carry: Tree, first: bool, deterministic: bool
    ) -> tuple[Tree, Tree]:
        zeros = torch.zeros(tree.count_rows(batch), device=self.spec.device)
        yes = zeros == 0
        step = Step(
            obs=batch, reward=zeros, cont=zeros + 1, first=yes & first, last=~yes, ready=yes, info=info
        )
        with in_fp32(self.spec.device):
            decision, carry = self.act(step, carry, explore=not deterministic)
        if fault := find_non_finite(decision.action, "action"):
            raise NonFiniteError(f"The policy chose {fault[2]} as its {fault[0]}.")
        return decision.action, carry

    def _for_env(self, action: Tree, single: bool) -> Any:
        space = self.spec.action_space
        rows = tree.map_leaves(lambda leaf: leaf[0], action) if single else action
        return spaces.from_arrays(space, spaces.to_arrays(space, rows, "action"))


class Player:
    """Call `reset()` when an episode starts, then `predict(obs)` for each observation."""

    def __init__(self, policy: TrainedPolicy, deterministic: bool) -> None:
        self.policy = policy
        self.deterministic = deterministic
        self.reset()

    def reset(self) -> None:
        self._slots = 0
        self._carry: Tree = None
        self._stack: Tree = None
        self._seen: Tree = None
        self._mask: torch.Tensor | None = None

    def predict(self, obs: Any, *, action_mask: Any = ...) -> Any:
        policy = self.policy
        spec = policy.spec
        batch, single = policy._as_batch(obs, frames=spec.frame_stack > 1)
        info = policy._as_info(action_mask, batch, single)
        first = self._slots == 0
        if first:
            self._slots = tree.count_rows(batch)
            self._carry = policy.initial(self._slots)
            self._stack = spaces.blank(spec.observation_space, self._slots, spec.device)
        elif tree.count_rows(batch) != self._slots:
            raise ReverieError(
                f"This episode began with {self._slots} slots, not {tree.count_rows(batch)}. Call reset()."
            )
        if spec.frame_stack > 1:
            starting = torch.full((self._slots,), first, device=spec.device)
            batch = self._stack = push_frame(self._stack, batch, starting, spec.frame_padding)
        action, self._carry = policy._decide(batch, info, self._carry, first, self.deterministic)
        self._seen = batch
        self._mask = info.get(masks.KEY)
        return policy._for_env(action, single)

    @torch.no_grad()
    def return_distribution(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The discounted returns that the agent expects of its latest action, and their probabilities.

        None before the first action, and for an agent that learns only the mean.
        """
        found = None if self._seen is None else self.policy.agent.return_distribution(self._seen, self._mask)
        return None if found is None else (found[0][0].numpy(force=True), found[1][0].numpy(force=True))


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

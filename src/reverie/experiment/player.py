"""Playing episodes with a trained policy: what it has to keep from one observation to the next."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.memory import RememberingAgent
from reverie.core import action_history, masks, spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.records import step_of
from reverie.core.tree import Tree
from reverie.envs.wrappers import push_frame
from reverie.nets.actions import PastActions

if TYPE_CHECKING:
    from reverie.experiment.policy import TrainedPolicy


class Player:
    """Call `reset()` when an episode starts, then `predict(obs)` for each observation.

    It keeps the policy's memory, its stack of frames and its latest actions, for one env or a batch.
    """

    def __init__(self, policy: "TrainedPolicy", deterministic: bool, *, takes_stacks: bool = False) -> None:
        self.policy = policy
        self.deterministic = deterministic
        spec = policy.spec
        self._stacks_frames = spec.frame_stack > 1 and not takes_stacks
        self._past = PastActions(spec.action_space, spec.action_history).to(spec.device)
        self.reset()

    def reset(self, where: Any = None) -> None:
        """In a batch, `where` has a true or false for each env: whether it starts an episode next."""
        if where is None:
            self._first: Any = None
            self._carry: Tree = None
            self._stack: Tree = None
            self._history: Tree = None
            self._seen: Tree = None
            self._mask: Tensor | None = None
            return
        marks = np.atleast_1d(where.numpy(force=True) if isinstance(where, Tensor) else where)
        slots = len(marks) if self._first is None else len(self._first)
        if marks.dtype != bool or marks.shape != (slots,):
            raise ReverieError(
                f"reset takes a true or false for each of the {slots} envs, not {marks.dtype} {marks.shape}."
            )
        if self._first is not None:
            self._first = self._first | torch.tensor(marks, device=self._first.device)

    def predict(self, obs: Any, *, action_mask: Any = ...) -> Any:
        policy, spec = self.policy, self.policy.spec
        batch, single = policy._as_batch(obs, frames=self._stacks_frames)
        info = policy._as_info(action_mask, batch, single)
        slots = tree.count_rows(batch)
        if self._first is None:
            self._begin(slots)
        elif slots != len(self._first):
            raise ReverieError(
                f"This episode began with {len(self._first)} slots, not {slots}. Call reset()."
            )
        stack = batch
        if self._stacks_frames:
            stack = push_frame(self._stack, batch, self._first, spec.frame_padding)
        history = self._past.cleared(self._history, self._first)
        step = step_of(action_history.join(spec, policy._as_read(stack), history), self._first, info)
        action, carry = policy._decide(step, self._carry, self.deterministic)

        agent = policy.agent
        self._seen = agent.history(step, self._carry) if isinstance(agent, RememberingAgent) else step.obs
        self._mask = info.get(masks.KEY)
        self._carry, self._stack = carry, stack
        self._history = self._past.pushed(history, action)
        self._first = torch.zeros_like(self._first)
        return policy._for_env(action, single)

    def _begin(self, slots: int) -> None:
        policy, device = self.policy, self.policy.spec.device
        self._first = torch.ones(slots, dtype=torch.bool, device=device)
        self._carry = policy.initial(slots)
        self._stack = spaces.blank(policy._given_space, slots, device)
        self._history = self._past.blank(slots)

    @torch.no_grad()
    def return_distribution(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The discounted returns that the agent expects of its latest action, and their probabilities.

        None before the first action, and for an agent that learns only the mean.
        """
        found = None if self._seen is None else self.policy.agent.return_distribution(self._seen, self._mask)
        return None if found is None else (found[0][0].numpy(force=True), found[1][0].numpy(force=True))

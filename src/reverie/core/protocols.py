"""The calls that parts answer. Anything with these methods will do."""

from typing import Any, Literal, Protocol, runtime_checkable

from torch import Tensor

from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree

State = dict[str, Any]


@runtime_checkable
class Stateful(Protocol):
    """A part that a checkpoint can hold. Its state has tensors and plain values only."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> Any: ...


@runtime_checkable
class Env(Protocol):
    """A batch of slots that step together.

    A slot's action is taken only if its previous step was ready and not last.
    After `last` come zero or more idle ticks, then `first`.
    """

    spec: Spec

    def reset(self, seed: int) -> Step:
        """Start every slot afresh."""

    def step(self, action: Tree) -> Step:
        """Take `[N, ...]` actions in the env's own units, and advance one tick."""

    def close(self) -> None:
        """Release what the env holds."""


@runtime_checkable
class Policy(Protocol):
    """Decides for a batch of slots. Memory per slot lives in `carry`, a tree of `[N, ...]` tensors."""

    def initial(self, n: int) -> Tree:
        """The carry of `n` new slots."""

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        """A `Decision` for every slot, and the new carry."""


class Storage(Protocol):
    """Keeps each ready step with the decision that led to it. Idle slots write nothing."""

    def add(self, decision: Decision, step: Step) -> None:
        """Write a row for each slot that is ready."""


@runtime_checkable
class Prioritized(Protocol):
    """A storage whose batches have an `index`, by which it takes their errors back."""

    def reprioritize(self, index: Tensor, errors: Tensor) -> None: ...


# `relabels_goals`: it recomputes rewards for other goals than the env set.
# `counts_in_tensor`: its `count_transitions()` is its length, as a tensor that a recording can read.
# `has_fixed_shapes`: likewise `is_full()` is its `full`, and `drain_padded()` may stand for `drain()`.
Ability = Literal["relabels_goals", "counts_in_tensor", "has_fixed_shapes"]


def declares(storage: Any, ability: Ability) -> bool:
    """Whether a storage, or its class, has this attribute set. A user's need not know of any."""
    return getattr(storage, ability, False)

"""Functions that a user supplies in place of learning: calling them, and checking them on real data."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.errors import ReverieError, warn
from reverie.core.parts import Part
from reverie.core.tree import Tree

TOLERANCE = 1e-3


class Supplied:
    def __init__(self, choice: Part, arguments: str) -> None:
        self.label = f"The {choice.kind} {choice.name}"
        self.arguments = arguments
        if not callable(choice.source):
            raise ReverieError(f"{self.label} must be a function of ({arguments}).")
        self.function = partial(choice.source, **choice.keywords())

    def __call__(self, *batches: Tree) -> Any:
        try:
            # Copies, since a function that edits them would change the imagined state.
            return self.function(*tree.clone(batches))
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise ReverieError(
                f"{self.label} failed on ({self.arguments}), which are batches of PyTorch tensors: {error}"
            ) from error

    def column(self, values: Any, like: Tensor) -> Tensor:
        """What it returned, as one float for each row of `like`."""
        return self.shaped(values, like.new_empty(len(like), dtype=torch.float32))

    def shaped(self, values: Any, like: Tensor) -> Tensor:
        try:
            values = torch.as_tensor(values, device=like.device)
        except (TypeError, ValueError, RuntimeError):
            raise ReverieError(f"{self.label} must return tensors, not {values!r:.60}.") from None
        if values.shape not in (like.shape, (*like.shape, 1)):
            raise ReverieError(
                f"{self.label} must return the shape {list(like.shape)} for a batch of {len(like)}, "
                f"not {list(values.shape)}."
            )
        return values.reshape(like.shape).to(like.dtype)


class Disagreements:
    """Compares what was supplied with what happened, and warns once for each function."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def fraction(self, label: str, supplied: Tree, real: Tree) -> float:
        """The fraction of the rows on which they disagree."""
        given, found = tree.flatten_rows(supplied), tree.flatten_rows(real)
        # Rounding grows with a number's size, so it gets a tolerance of its own.
        allowed = TOLERANCE * found.std(0, correction=0) + 1e-5 * found.abs() + 1e-9
        gaps = ((given - found).abs() / allowed).nan_to_num(torch.inf).amax(1)
        wrong = int((gaps > 1).sum())
        if wrong and label not in self._warned:
            self._warned.add(label)
            worst = int(gaps.argmax())
            warn(
                f"{label} disagrees with {wrong:,} of {len(gaps):,} real transitions. At worst it gives "
                f"{_numbers(given[worst])} where the env gave {_numbers(found[worst])}."
            )
        return wrong / len(gaps)


def _numbers(row: Tensor) -> str:
    return ", ".join(f"{number:.5g}" for number in row[:8].tolist())

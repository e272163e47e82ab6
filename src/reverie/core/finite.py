"""Finding NaN and infinity, and saying where they are."""

import math

import torch
from torch import Tensor

from reverie.core.tree import Tree, leaves, named_leaves


def all_finite(tree: Tree) -> Tensor:
    """As a tensor, so that the host need not wait. Zero times a number is 0 only if that is finite."""
    sums = [(leaf * 0).sum() for leaf in leaves(tree) if leaf.is_floating_point()]
    return sum(sums, leaves(tree)[0].new_zeros((), dtype=torch.float32)) == 0


def find_non_finite(tree: Tree, name: str) -> tuple[str, int, float] | None:
    """The path, row and value of the first number that is not finite."""
    for path, leaf in named_leaves(tree, name):
        # One sum is far cheaper than a mask, and is finite only if every term is.
        if not leaf.is_floating_point() or math.isfinite(leaf.sum().item()):
            continue
        rows = leaf.reshape(len(leaf) if leaf.dim() else 1, -1)
        places = (~rows.isfinite()).nonzero()
        if len(places):
            row, column = places[0].tolist()
            return path, row, float(rows[row, column])
    return None

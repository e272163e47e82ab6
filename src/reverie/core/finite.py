"""Finding NaN and infinity, and saying where they are."""

import math

from reverie.core.tree import Tree, named_leaves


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

"""Trees of tensors: a tensor, or dicts and dataclasses of trees."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from reverie.core.devices import upload

# A tensor, or a dict of trees. Which one depends on the space, so a union would only force casts.
Tree: TypeAlias = Any
T = TypeVar("T")


def map_leaves(function: Callable[..., Tensor], tree: T, *others: Any) -> T:
    """Apply `function` to matching leaves. Dicts are matched by key, never by order."""
    node: Any = tree
    if isinstance(node, Tensor):
        node = function(node, *others)
    elif isinstance(node, dict):
        node = {key: map_leaves(function, node[key], *[other[key] for other in others]) for key in node}
    elif isinstance(node, tuple):
        node = tuple(map_leaves(function, *items) for items in zip(node, *others, strict=True))
    elif node is not None:
        node = type(node)(**map_leaves(function, vars(node), *map(vars, others)))
    return node


def named_leaves(tree: Tree, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its path, such as `obs['goal']`."""
    if isinstance(tree, dict):
        for key, child in tree.items():
            yield from named_leaves(child, f"{name}[{key!r}]" if name else key)
    else:
        yield name, tree


def per_row(mask: Tensor, like: Tensor) -> Tensor:
    """Give `mask` trailing dimensions, so that it broadcasts over whole rows of `like`."""
    missing = like.dim() - mask.dim()
    return mask.reshape(mask.shape + (1,) * missing) if missing else mask


def select(mask: Tensor, chosen: T, otherwise: T) -> T:
    """Rows of `chosen` where `mask` holds. Unlike a product, this lets no NaN through."""
    return map_leaves(lambda a, b: torch.where(per_row(mask, a), a, b), chosen, otherwise)


def take(tree: T, rows: Tensor) -> T:
    return map_leaves(lambda leaf: leaf.index_select(0, rows), tree)


def marked_first(values: Tensor, marks: Tensor, size: int) -> Tensor:
    """The marked values in order, and then over again until there are `size`. At least one is marked."""
    ranks = marks.cumsum(0)
    packed = values.new_zeros(len(values) + 1).index_copy_(0, torch.where(marks, ranks, 0), values)
    return packed.index_select(0, torch.arange(size, device=values.device) % ranks[-1] + 1)


def concatenate(first: T, *others: T) -> T:
    return map_leaves(lambda *leaves: torch.cat(leaves), first, *others)


def clone(tree: T) -> T:
    return map_leaves(torch.clone, tree)


def overwrite(tree: T, values: T) -> None:
    """Copy the values into the tree's own tensors."""
    map_leaves(lambda old, new: old if old is new else old.copy_(new), tree, values)


def layout(tree: Tree) -> Hashable:
    """A tree's structure, shapes and types."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    if isinstance(tree, tuple):
        return tuple(map(layout, tree))
    if tree is None:
        return None
    children = tree if isinstance(tree, dict) else vars(tree)
    return frozenset([(name, layout(child)) for name, child in children.items()])


def to_device(tree: T, device: torch.device) -> T:
    return map_leaves(lambda leaf: upload(leaf, device), tree)


def leaves(tree: Tree) -> list[Tensor]:
    """The tensors, with those of a dict in the order of its sorted keys."""
    if isinstance(tree, Tensor):
        return [tree]
    if tree is None:
        return []
    if isinstance(tree, tuple):
        return [leaf for child in tree for leaf in leaves(child)]
    children = tree if isinstance(tree, dict) else vars(tree)
    return [leaf for key in sorted(children) for leaf in leaves(children[key])]


def count_rows(tree: Tree) -> int:
    return len(leaves(tree)[0])


def tile(tree: T, copies: int) -> T:
    """All the rows, `copies` times over."""
    if copies == 1:
        return tree
    return map_leaves(lambda leaf: leaf.expand(copies, *leaf.shape).flatten(0, 1), tree)


def flatten_rows(tree: Tree) -> Tensor:
    """Every number of each row, as `[rows, numbers]` floats."""
    columns = [leaf.reshape(len(leaf), -1).float() for leaf in leaves(tree)]
    return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)


def unflatten_rows(flat: Tensor, like: T) -> T:
    """Undo `flatten_rows`, for a tree of floats with the row shapes of `like`."""
    shapes = leaves(like)
    parts = flat.split([leaf[0].numel() for leaf in shapes], dim=1)
    found = {id(leaf): part.reshape(-1, *leaf.shape[1:]) for leaf, part in zip(shapes, parts, strict=True)}
    return map_leaves(lambda leaf: found[id(leaf)], like)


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

"""Gymnasium spaces as trees of tensors. A Tuple becomes a dict with the keys "0", "1", ..."""

from collections.abc import Callable, Collection, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from reverie.core.errors import ReverieError
from reverie.core.tree import Tree

Path = tuple[str, ...]
LEAF_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)


def children(space: Space) -> dict[str, Space] | None:
    """The parts of a Dict or Tuple; None for a leaf."""
    if isinstance(space, Dict):
        return dict(space.spaces)
    if isinstance(space, Tuple):
        return {str(index): part for index, part in enumerate(space.spaces)}
    return None


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf space with its keys. They come sorted, so that the order of a Dict never matters."""
    parts = children(space)
    if parts is None:
        yield path, space
        return
    for key in sorted(parts):
        yield from leaves(parts[key], (*path, key))


def without(space: Any, keys: Collection[str]) -> Any:
    """A Dict without these keys. Any other space has none, and stays as it is."""
    if not keys or not isinstance(space, Dict):
        return space
    return Dict([(key, part) for key, part in space.spaces.items() if key not in keys])


def at(tree: Tree, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def assemble(paths: list[Path], values: list[Any]) -> Tree:
    """The tree that holds each value at its path."""
    if paths == [()]:
        return values[0]
    tree: dict[str, Any] = {}
    for path, value in zip(paths, values, strict=True):
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return tree


def label(role: str, path: Path) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def map_space(function: Callable[..., Any], space: Space, *trees: Tree) -> Tree:
    """The tree of `function(leaf space, *leaves of trees)`."""
    parts = children(space)
    if parts is None:
        return function(space, *trees)
    return {key: map_space(function, part, *[tree[key] for tree in trees]) for key, part in parts.items()}


def check_supported(space: Space, role: str, path: Path = ()) -> None:
    name = label(f"The {role} space", path)
    parts = children(space)
    if parts is None:
        if not isinstance(space, LEAF_SPACES):
            raise ReverieError(
                f"{name} is a {type(space).__name__}. Reverie takes Box, "
                "Discrete, MultiDiscrete and MultiBinary, and a Dict or Tuple of them."
            )
        if 0 in shape_of(space):
            raise ReverieError(f"{name} is empty: {space}.")
        return
    if not parts:
        raise ReverieError(f"{name} is empty: {space}.")
    for key, part in parts.items():
        if not isinstance(key, str):
            raise ReverieError(f"{name} has a key that is not a string: {key!r}.")
        check_supported(part, role, (*path, key))


def shape_of(leaf: Space) -> tuple[int, ...]:
    return tuple(int(size) for size in leaf.shape or ())


def exceeds_int64(leaf: Space) -> bool:
    """Such a leaf is held as floats, as networks see it anyway: PyTorch hardly computes in uint64."""
    return isinstance(leaf, Box) and leaf.dtype == np.uint64 and leaf.high.max() > np.iinfo(np.int64).max


def tensor_dtype(leaf: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, array_dtype(leaf))).dtype


def array_dtype(leaf: Space) -> np.dtype:
    """How a leaf is held: floats as float32, bytes as they are, other integers as int64."""
    dtype = np.dtype(leaf.dtype)
    if dtype.kind == "f" or exceeds_int64(leaf):
        return np.dtype(np.float32)
    if isinstance(leaf, Box | MultiBinary) and dtype.itemsize == 1:
        return dtype
    return np.dtype(np.int64)


def blank_arrays(space: Space, n: int) -> Tree:
    """`n` copies of a harmless member of the space."""

    def blank(leaf: Any) -> np.ndarray:
        value = np.clip(0, leaf.low, leaf.high) if isinstance(leaf, Box) else getattr(leaf, "start", 0)
        return np.full((n, *shape_of(leaf)), value, dtype=array_dtype(leaf))

    return map_space(blank, space)


def blank(space: Space, n: int, device: torch.device) -> Tree:
    return map_space(lambda _, array: torch.from_numpy(array).to(device), space, blank_arrays(space, n))


def to_arrays(space: Space, value: Any, role: str = "observation") -> Tree:
    """A value, or a batch of them, as Gymnasium gives it -> a tree of new arrays."""
    parts = children(space)
    if parts is None:
        try:
            return _to_array(value, array_dtype(space))
        except (TypeError, ValueError, OverflowError) as error:
            raise ReverieError(f"The {role} does not fit its space {space}: {error}.") from error
    if isinstance(space, Tuple) and isinstance(value, tuple | list | np.ndarray):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, Mapping):
        raise ReverieError(f"The {role} is a {type(value).__name__}, but its space is {space}.")
    for key in parts:
        if key not in value:
            raise ReverieError(f"The {role} lacks {key!r}, which its space declares.")
    return {key: to_arrays(part, value[key], label(role, (key,))) for key, part in parts.items()}


def _to_array(value: Any, dtype: np.dtype) -> np.ndarray:
    given = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    if given.dtype == dtype:
        return given.copy()
    if given.dtype == object:
        given = _without_objects(given)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"{value!r:.60} is not made of numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(dtype, order="C")
    if dtype.kind != "f" and (array != given).any():
        raise ValueError(f"{given[array != given].flat[0]} cannot be held as {dtype}")
    return array


def _without_objects(given: np.ndarray) -> np.ndarray:
    """A row of a pandas table with columns of several types is an array of objects."""
    plain = np.array(given.tolist())
    # Such as a Decimal, for which NumPy has no type.
    if plain.dtype == object and all(isinstance(each, Number | np.bool_) for each in plain.flat):
        return plain.astype(float)
    return plain


def from_arrays(space: Space, tree: Tree) -> Any:
    """A tree of arrays -> what a Gymnasium env takes, in the space's own dtype."""
    if isinstance(space, Discrete):
        return int(tree) if np.ndim(tree) == 0 else np.array(tree, dtype=space.dtype)
    parts = children(space)
    if parts is None:
        if exceeds_int64(space):
            # The type's largest value rounds up in float32, to one that it cannot hold.
            tree = np.minimum(tree, np.nextafter(np.float32(2**64), np.float32(0)))
        array = np.array(tree, dtype=space.dtype)
        if isinstance(space, Box) and space.dtype != np.float32:
            # A bound can round outwards in float32.
            np.clip(array, space.low, space.high, out=array)
        return array
    values = {key: from_arrays(part, tree[key]) for key, part in parts.items()}
    return tuple(values.values()) if isinstance(space, Tuple) else values


def stacked(space: Space, depth: int) -> Space:
    """The space of `depth` frames of `space`, on a new first axis of every leaf."""

    def repeat(value: Any) -> np.ndarray:
        return np.stack([value] * depth)

    if isinstance(space, Dict):
        return Dict([(key, stacked(part, depth)) for key, part in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([stacked(part, depth) for part in space.spaces])
    leaf: Any = space
    if isinstance(space, Box):
        return Box(repeat(leaf.low), repeat(leaf.high), dtype=leaf.dtype)
    if isinstance(space, MultiBinary):
        return MultiBinary((depth, *leaf.shape))
    counts = leaf.n if isinstance(space, Discrete) else leaf.nvec
    return MultiDiscrete(repeat(counts), start=repeat(leaf.start), dtype=leaf.dtype)


def categories(leaf: Discrete | MultiDiscrete) -> tuple[list[int], list[int]]:
    """The number of choices and the first choice of each component, flattened."""
    counts = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    return np.ravel(counts).tolist(), np.ravel(leaf.start).tolist()


def check_choices(leaf: Discrete | MultiDiscrete, values: np.ndarray, name: str) -> None:
    """A choice out of range would silently light up a neighbour's one-hot column."""
    offsets = values - leaf.start
    counts = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    if ((offsets < 0) | (offsets >= counts)).any():
        raise ReverieError(f"{name} is {values}, which lies outside its space {leaf}.")

"""Distributions over actions, as closed formulas: their names, and which one a space gets."""

from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.nets.distributions.base import Distribution
from reverie.nets.distributions.continuous import BoundedNormal, Gaussian, SquashedNormal
from reverie.nets.distributions.discrete import Bernoulli, Categorical, MultiCategorical
from reverie.nets.distributions.joint import Joint


def usual_distribution(leaf: Any, *, log_std: float = -0.5) -> Distribution:
    """Categorical, Bernoulli or Gaussian, by the kind of action.

    `log_std`: The first log standard deviation of a Gaussian, for actions scaled to -1..1.
    """
    if isinstance(leaf, Box):
        return Gaussian(leaf, log_std=log_std)
    if isinstance(leaf, MultiBinary):
        return Bernoulli(leaf)
    return Categorical(leaf) if isinstance(leaf, Discrete) else MultiCategorical(leaf)


DISTRIBUTIONS = {
    "auto": usual_distribution,
    "categorical": Categorical,
    "multi-categorical": MultiCategorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "squashed-normal": SquashedNormal,
    "bounded-normal": BoundedNormal,
}


def build_distribution(choice: Part, space: Space) -> Distribution:
    """The chosen distribution on every leaf that it fits, and the usual one on the others."""
    if not choice.is_factory:
        return choice.source
    paths, leaves = zip(*spaces.leaves(space), strict=True)
    takes = getattr(choice.source, "takes", Distribution.takes)
    if not any(isinstance(leaf, takes) for leaf in leaves):
        kinds = " or ".join(kind.__name__ for kind in takes)
        raise ReverieError(f"The distribution '{choice.name}' needs {kinds} actions, not {space}.")
    parts = [choice.build(leaf) if isinstance(leaf, takes) else usual_distribution(leaf) for leaf in leaves]
    return parts[0] if paths == ((),) else Joint(list(paths), parts)

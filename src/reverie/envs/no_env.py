"""What stands in for the env of a run that has only recorded steps."""

from typing import NoReturn

from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.core.tree import Tree

NO_ENV = "none"


class NoEnv:
    """It has the spaces of the data, and nothing to step."""

    has_nothing_to_step = True

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def reset(self, seed: int) -> NoReturn:
        raise ReverieError("This run has no env to step.")

    def step(self, action: Tree) -> NoReturn:
        self.reset(0)

    def close(self) -> None:
        """There is nothing to release."""

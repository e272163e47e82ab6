"""pettingzoo/FAMILY/TASK: games and teams (Terry et al. 2021)."""

from collections.abc import Iterable
from typing import Any

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.envs.suites.base import GymnasiumTask


class PettingZooConfig(Options):
    options: dict[str, Any] = option({}, "Keywords for the task, such as options.max_cycles.")


class PettingZooTask(GymnasiumTask):
    prefix = "pettingzoo"
    module = "pettingzoo"
    example = "classic/tictactoe-v3"
    Config = PettingZooConfig

    def tasks(self) -> Iterable[str]:
        library = self.library()
        return {*library.aec_registry, *library.parallel_registry}

    def make(self, render_mode: str | None) -> Any:
        library = self.library()
        # In parallel, all of an env's slots are ready at once.
        kind = "parallel" if self.task in library.parallel_registry else "aec"
        drawing = {} if render_mode is None else {"render_mode": render_mode}
        try:
            return library.make(kind, self.task, **self.config.options | drawing)
        except Exception as error:
            raise ReverieError(f"Could not build pettingzoo/{self.task}: {error}") from error

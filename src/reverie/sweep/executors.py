"""Where a sweep's calls run: in local processes, or as Ray tasks."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reverie.core.cluster import connected
from reverie.core.devices import usable_cores
from reverie.core.errors import ReverieError
from reverie.experiment.placement import lanes_for
from reverie.experiment.processes import Stopped, call_apart, call_packed, pack
from reverie.experiment.recipe import Recipe
from reverie.sweep.config import SweepConfig

# Beyond it, calls wait here, where they take no memory.
MOST_TASKS_ON_RAY = 1000
POLL_SECONDS = 0.1
Calls = Sequence[Callable[[], Any]]
Outcomes = Generator[tuple[int, Any], None, None]


@dataclass(frozen=True)
class Local:
    lanes: list[dict[str, str]]

    def at_once(self, calls: int) -> int:
        return max(min(calls, len(self.lanes)), 1)

    def cores_each(self, calls: int) -> int:
        return max(usable_cores() // self.at_once(calls), 1)

    def describe(self, calls: int) -> str:
        return f"{self.at_once(calls)} at a time"

    def run(self, calls: Calls) -> Outcomes:
        return call_apart(calls, self.lanes[: self.at_once(len(calls))])


@dataclass(frozen=True)
class OnRay:
    """A task starts a process as `Local` does, so a trial that crashes is not taken for a lost node."""

    config: SweepConfig
    threads: int
    ray: Any

    def cores_each(self, calls: int) -> int:
        return self.threads

    def describe(self, calls: int) -> str:
        return "on Ray"

    def run(self, calls: Calls) -> Outcomes:
        task = self.ray.remote(num_cpus=self.threads, num_gpus=self.config.gpus)(call_packed)
        folder = str(Path.cwd())
        waiting = enumerate(calls)
        running: dict[Any, int] = {}
        try:
            while True:
                room = (self.config.jobs or MOST_TASKS_ON_RAY) - len(running)
                for number, call in itertools.islice(waiting, room):
                    running[task.remote(pack(call), folder)] = number
                if not running:
                    return
                done = self._first_done(list(running))
                yield running.pop(done), self._result(done)
        finally:
            self._let_save(list(running))

    def _let_save(self, tasks: list[Any]) -> None:
        """Ray kills what is left when the sweep ends. A task that is cancelled stops its trial and waits."""
        # Those that wait go first, or they would start in the place of those that end.
        for task in reversed(tasks):
            self.ray.cancel(task)
        while tasks:
            tasks.remove(self._first_done(tasks))

    def _first_done(self, tasks: list[Any]) -> Any:
        # A signal that comes while Ray itself waits would lose its exit status.
        while not (done := self.ray.wait(tasks, timeout=0)[0]):
            time.sleep(POLL_SECONDS)
        return done[0]

    def _result(self, task: Any) -> Any:
        try:
            return self.ray.get(task)
        except self.ray.exceptions.RayError as error:
            # A lost node is no fault of the trial, which so stays pending.
            kind = ReverieError if isinstance(error, self.ray.exceptions.OutOfMemoryError) else Stopped
            return kind(f"Ray could not run it: {str(error).strip().splitlines()[-1]}")


Executor = Local | OnRay


@contextmanager
def executor_for(config: SweepConfig, recipes: Sequence[Recipe]) -> Iterator[Executor]:
    """The `recipes` stand for all trials. The first says how many threads each has."""
    threads = recipes[0].run_config.threads or 1
    if not config.uses_ray:
        yield Local(lanes_for(recipes, config.jobs or max(usable_cores() // threads, 1)))
        return
    cpus = config.jobs * threads if config.jobs else max(usable_cores(), threads)
    with connected(config.ray_address, cpus) as ray:
        # A cluster may still grow, but here the trials would wait for ever.
        if config.ray_address is None and config.gpus > (found := ray.cluster_resources().get("GPU", 0)):
            raise ReverieError(f"gpus is {config.gpus:g}, but Ray finds {found:g} on this machine.")
        yield OnRay(config, threads, ray)

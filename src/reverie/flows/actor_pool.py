"""The learner's handles on its actors: asking them, hearing from them, and replacing those that are lost."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

from reverie.agents.impala import ActorsConfig
from reverie.core.errors import EnvLost, NonFiniteError, warn
from reverie.flows.actor import Actor

POLL_SECONDS = 0.2
# A longer gap between two looks is the learner's own, such as an evaluation, and counts against no actor.
LONGEST_GAP_SECONDS = 2.0
CLOSING_SECONDS = 5.0
# However short actor_timeout is, a new process has to import PyTorch and build its env.
STARTING_SECONDS = 120.0
NO_ROOM_HINT = "Add a node, or lower actors or actor_cpus."


@dataclass
class ActorHandle:
    """One actor's place. Its replacements take it over."""

    number: int
    actor: Any = None
    stage: Literal["unplaced", "opening", "running"] = "unplaced"
    asked: int = 0
    silent_seconds: float = 0.0
    losses_in_a_row: int = 0


@dataclass
class Request:
    handle: ActorHandle
    steps: int


class ActorPool:
    """The queue is Ray's own: the calls that are under way or unread, at most `queue_depth` an actor."""

    def __init__(
        self, ray: ModuleType, config: ActorsConfig, setup: bytes, next_seed: Callable[[], int]
    ) -> None:
        self.ray = ray
        self.config = config
        self.setup = setup
        self.next_seed = next_seed
        self.handles = [ActorHandle(number) for number in range(config.actors)]
        self.requests: dict[Any, Request] = {}
        """By Ray's reference to the answer, oldest first."""
        self.lost = 0
        self.queued = 0
        """The answers that lay unread, besides the one that was last taken."""
        self.waited = 0.0
        """Seconds in which there was no answer to read."""
        self._factory = ray.remote(num_cpus=config.actor_cpus)(Actor)
        self._looked_at = time.monotonic()
        self._has_warned = False
        self._warn_of_small_cluster()
        for handle in self.handles:
            self._start(handle)

    @property
    def running(self) -> list[ActorHandle]:
        return [handle for handle in self.handles if handle.stage == "running"]

    @property
    def reserved_steps(self) -> int:
        """The most steps that the open requests can bring."""
        return sum(request.steps for request in self.requests.values())

    def free_handle(self) -> ActorHandle | None:
        """The least busy of the actors that may be asked for another rollout."""
        free = [handle for handle in self.running if handle.asked < self.config.queue_depth]
        return min(free, key=lambda handle: handle.asked, default=None)

    def ask(self, handle: ActorHandle, weights: bytes, steps: int, overshoot: int) -> None:
        self._expect(handle, handle.actor.collect.remote(weights, steps), steps + overshoot)

    def receive(self) -> tuple[ActorHandle, bytes] | None:
        """The oldest rollout that is ready. It waits only a moment, so that the run hears signals."""
        references = list(self.requests)
        ready, _ = self.ray.wait(references, num_returns=len(references), timeout=0)
        if not ready:
            began = time.perf_counter()
            ready, _ = self.ray.wait(references, timeout=POLL_SECONDS)
            self.waited += time.perf_counter() - began
        self.queued = max(len(ready) - 1, 0)
        self._watch_silence({self.requests[reference].handle.number for reference in ready})
        return self._take(ready[0]) if ready else None

    def close(self) -> None:
        """Give the actors a moment to close their envs, and then end them."""
        closing = [handle.actor.close.remote() for handle in self.running]
        self.ray.wait(closing, num_returns=len(closing), timeout=CLOSING_SECONDS)
        for handle in self.handles:
            self.ray.kill(handle.actor)

    def _warn_of_small_cluster(self) -> None:
        config = self.config
        cores = self.ray.cluster_resources().get("CPU", 0)
        if cores < round(config.actors * config.actor_cpus, 4):
            self._has_warned = True
            warn(
                f"Ray has {cores:g} cores, too few for {config.actors} actors with actor_cpus="
                f"{config.actor_cpus:g}. Those that find no room wait for it. {NO_ROOM_HINT}"
            )

    def _start(self, handle: ActorHandle) -> None:
        handle.actor = self._factory.remote()
        handle.stage = "unplaced"
        handle.asked = 0
        handle.silent_seconds = 0.0
        self._expect(handle, handle.actor.greet.remote())

    def _expect(self, handle: ActorHandle, reference: Any, steps: int = 0) -> None:
        handle.asked += 1
        self.requests[reference] = Request(handle, steps)

    def _take(self, reference: Any) -> tuple[ActorHandle, bytes] | None:
        handle = self.requests.pop(reference).handle
        handle.asked -= 1
        handle.silent_seconds = 0.0
        try:
            answer = self.ray.get(reference)
        except self.ray.exceptions.RayTaskError as error:
            # Code that raises would do so again in a new actor, so it ends the run.
            kind = NonFiniteError if isinstance(error.cause, NonFiniteError) else EnvLost
            raise kind(f"In actor {handle.number}: {error.cause}") from None
        except self.ray.exceptions.RayError as error:
            self._replace(handle, "was lost", f" Ray says: {error}")
            return None
        if handle.stage == "running":
            handle.losses_in_a_row = 0
            return handle, answer
        if handle.stage == "unplaced":
            handle.stage = "opening"
            self._expect(handle, handle.actor.open.remote(sys.path, self.setup, self.next_seed()))
        else:
            handle.stage = "running"
        return None

    def _watch_silence(self, answering: set[int]) -> None:
        now = time.monotonic()
        gap = min(now - self._looked_at, LONGEST_GAP_SECONDS)
        self._looked_at = now
        for handle in self.handles:
            if not handle.asked or handle.number in answering:
                continue
            handle.silent_seconds += gap
            if handle.stage == "unplaced":
                self._watch_unplaced(handle)
            elif handle.silent_seconds > self._patience(handle):
                self._replace(handle, f"was silent for {self._patience(handle):g} s (actor_timeout)", "")

    def _patience(self, handle: ActorHandle) -> float:
        timeout = self.config.actor_timeout or math.inf
        return timeout if handle.stage == "running" else max(timeout, STARTING_SECONDS)

    def _watch_unplaced(self, handle: ActorHandle) -> None:
        """A cluster may grow, so an actor waits for room as long as another one works."""
        patience = self._patience(handle)
        if all(each.stage == "unplaced" and each.silent_seconds > patience for each in self.handles):
            raise EnvLost(
                f"Ray has had no room for any actor for {patience:g} s (actor_timeout). {NO_ROOM_HINT}"
            )
        if handle.silent_seconds > STARTING_SECONDS and not self._has_warned:
            self._has_warned = True
            warn(f"Actor {handle.number} has waited {STARTING_SECONDS:g} s for room in Ray. {NO_ROOM_HINT}")

    def _replace(self, handle: ActorHandle, cause: str, details: str) -> None:
        self.ray.kill(handle.actor)
        self.requests = {
            key: request for key, request in self.requests.items() if request.handle is not handle
        }
        self.lost += 1
        handle.losses_in_a_row += 1
        if handle.losses_in_a_row > self.config.actor_restarts:
            handle.stage = "unplaced"
            raise EnvLost(
                f"Actor {handle.number} {cause}, and has used up actor_restarts={self.config.actor_restarts} "
                f"without a rollout in between. To see whether the env is at fault, try actors=0.{details}"
            )
        warn(f"Actor {handle.number} {cause}. A new one takes its place, and starts new episodes.")
        self._start(handle)

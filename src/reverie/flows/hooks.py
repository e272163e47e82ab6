"""How an optional feature goes around a flow and its collector, which know it only as a `Hook`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from reverie.compile.control import on_host
from reverie.core.graphs import Graphs
from reverie.core.protocols import State, Stateful, Storage
from reverie.core.records import Decision, Metrics, Rollout, Step
from reverie.core.state import UnknownKeyError

if TYPE_CHECKING:
    from reverie.flows.collector import Collector

Update = Callable[[Any], Metrics]


class Hook:
    """A subclass writes the methods that it needs, and `state_dict` and `load_state_dict` if it has state.

    Those of a tick or an update may be recorded with it, so they keep to the rules of `core.graphs`, or
    say otherwise with `on_host` or `needs_python`.
    """

    def before_ticks(self) -> None:
        """In Python, before a tick or a recorded loop of ticks."""

    def on_decision(self) -> None:
        """The policy has chosen, and the env is about to be stepped."""

    def on_arrival(self) -> None:
        """The env has answered a step or a reset."""

    def on_tick(self, collector: "Collector") -> None:
        """Some slot is ready: `collector.pending` led to `collector.step`."""

    def on_actor_rollout(self, rollout: Rollout) -> None:
        """In place of `on_tick`, for the ticks that another process took."""

    def before_storing(self, decision: Decision, step: Step) -> Decision:
        """It may add extras."""
        return decision

    def on_steps(self, steps: Step, graphs: Graphs) -> None:
        """The normalisers have seen these real `[T, N]` steps. Each step comes once."""

    def around_update(self, update: Update, batch: Any) -> Metrics:
        return update(batch)

    def in_imagination(self, collector: "Collector") -> "Hook | None":
        """Its counterpart for a collector that plays in a model."""
        return None

    def take_metrics(self) -> Metrics:
        """For a row of the run's metrics."""
        return {}


class Hooks:
    """In the order in which they were added. A checkpoint holds their state by name."""

    def __init__(self) -> None:
        self._by_name: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Hook]:
        return iter(self._by_name.values())

    def get(self, name: str) -> Any:
        return self._by_name.get(name)

    def set(self, name: str, hook: Hook | None) -> None:
        if hook is None:
            self._by_name.pop(name, None)
        else:
            self._by_name[name] = hook

    def around(self, update: Update) -> Update:
        for hook in self:
            update = partial(hook.around_update, update)
        return update

    def follow_into_model(self, collector: "Collector") -> None:
        for name, hook in self._by_name.items():
            collector.hooks.set(name, hook.in_imagination(collector))

    def state_dict(self) -> State:
        return {name: hook.state_dict() for name, hook in self._by_name.items() if isinstance(hook, Stateful)}

    def load_state_dict(self, state: State) -> None:
        for name, saved in state.items():
            if name not in self._by_name:
                raise UnknownKeyError(name, "the flow's hooks")
            self._by_name[name].load_state_dict(saved)


class RecordingHook(Hook):
    """Hands each tick to a second storage, in Python."""

    def __init__(self, recording: Storage) -> None:
        self.recording = recording

    def on_tick(self, collector: "Collector") -> None:
        on_host(lambda: self.recording.add(collector.pending, collector.step))

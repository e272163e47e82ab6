"""What a callback is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from reverie.agents.base import Agent
from reverie.core.status import Status
from reverie.envs.commands import EnvHandle


@dataclass(kw_only=True)
class Event:
    """Sent after each cycle of the flow, and after each evaluation."""

    kind: Literal["cycle", "evaluation"]
    status: Status
    metrics: dict[str, float]
    """The cycle's losses and the recent `return`; or the evaluation's `eval_return` and `eval_length`."""
    agent: Agent
    env: EnvHandle = field(repr=False)
    """`call(name, *args)`, `get(name)` and `set(name, value)` reach every copy of the training env."""
    eval_env: EnvHandle = field(repr=False)
    """Likewise for the env that evaluations play in, which `env` leaves alone."""
    log: Callable[[str, Any], None] = field(repr=False)
    """`log(name, value)` adds a number to the metrics. A row holds the mean of those since the last."""
    save: Callable[[], None] = field(repr=False)
    """Writes a checkpoint and the policy, once every callback has seen this event."""

    def stop(self) -> None:
        """End the run here. It can be resumed."""
        self.status.stop_reason = self.status.stop_reason or "callback"


Callback = Callable[[Event], object]

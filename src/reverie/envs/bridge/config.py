"""The options of bridge/PORT."""

from typing import Any

from reverie.core.coercion import coerce
from reverie.core.options import Options, option, plain
from reverie.core.schedules import Schedule


class BridgeConfig(Options):
    behaviour: str | None = option(None, "The behaviour to train; by default the only one without a policy.")
    policies: dict[str, Any] = option({}, "For other behaviours, the run or policy file that drives each.")
    parameters: dict[str, Any] = option({}, "Numbers or schedules that the engine gets with each reset.")
    time_scale: float | None = option(None, "Speed of the game; 20 in training, 1 in evaluation.", above=0)
    host: str = option("127.0.0.1", "The address to listen on. Any but loopback needs a token.")
    timeout: float | None = option(60.0, "Seconds of silence after which an engine is dropped.", above=0)
    patience: float | None = option(600.0, "Seconds to wait while no engine is connected.", above=0)

    def check(self) -> None:
        self.schedules()

    def schedules(self) -> dict[str, Schedule]:
        return {name: coerce(f"parameters.{name}", Schedule, each) for name, each in self.parameters.items()}

    def record(self) -> dict[str, Any]:
        parameters = {name: plain(schedule) for name, schedule in self.schedules().items()}
        paths = {
            name: str(each) if hasattr(each, "__fspath__") else each for name, each in self.policies.items()
        }
        return super().record() | {"parameters": parameters, "policies": paths}

"""bridge/PORT: game engines that connect to this process."""

from reverie.core.errors import ReverieError
from reverie.core.protocols import Env
from reverie.envs.bridge.env import BridgeConfig, BridgeEnv
from reverie.envs.registry import Request
from reverie.envs.suites.base import SuiteTask

HIGHEST_PORT = 65_535


class BridgeTask(SuiteTask):
    prefix = "bridge"
    example = "11008"
    Config = BridgeConfig
    kept_options = ("behaviour", "policies", "parameters")
    machine_settings = (
        "env",
        *(f"env_kwargs.{name}" for name in ("host", "timeout", "patience", "time_scale")),
    )
    copyable = False

    def __init__(self, name: str, options: dict) -> None:
        super().__init__(name, options)
        port = name.partition("/")[2]
        if not (port.isascii() and port.isdecimal() and len(port) <= 5 and 1 <= int(port) <= HIGHEST_PORT):
            raise ReverieError(f"A bridge is named by its port, 1 to 65535, as in bridge/11008; not {name}.")
        self.port = int(port)

    @classmethod
    def task_of(cls, name: str) -> str | None:
        """A port does not say what is played on it, so all are one task."""
        return None if super().task_of(name) is None else "engine"

    def find(self, task: str) -> str:
        return task

    def build(self, request: Request, frame_stack: int) -> Env:
        return BridgeEnv(self.port, self.config, request)

    def build_for_rendering(self, frame_stack: int) -> None:
        raise ReverieError("A bridge carries no video. Watch or record the engine's own window.")

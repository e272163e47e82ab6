"""What a suite answers."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, ClassVar

import gymnasium

from reverie.core.errors import ReverieError, require, unknown
from reverie.core.options import Options
from reverie.core.records import Spec
from reverie.envs.registry import Request
from reverie.envs.screen import importing_without_screen


class SuiteTask:
    """One task of a suite, with its options. Building it checks both, and opens nothing."""

    prefix: ClassVar[str]
    """Also the name of its extra."""
    module: ClassVar[str]
    """What that extra installs."""
    example: ClassVar[str]
    Config: ClassVar[Any] = Options
    frame_stack: int = 1
    """Unless the user names another depth."""
    evaluation_slots: ClassVar[int | None] = None
    """For a suite whose slots are cheap: how many an evaluation may open."""
    kept_options: ClassVar[tuple[str, ...]] = ()
    """Those that a policy keeps from its training when it is scored on this task under any name."""
    machine_settings: ClassVar[tuple[str, ...]] = ()
    """The run's settings that say where the task runs and not what it is. A resume may change them."""
    is_batched: ClassVar[bool] = True
    """Whether `build` gives all the slots at once."""
    copyable: ClassVar[bool] = True
    own_limit: ClassVar[str | None] = None
    """For a batched suite: the option that stands in for `max_episode_steps`."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        try:
            self.config: Any = self.Config(**self.defaults_of(name) | options)
        except ReverieError as error:
            raise ReverieError(f"In the options of {name}: {error}") from None
        self.task = self.find(str(self.task_of(name)))

    @classmethod
    def task_of(cls, name: str) -> str | None:
        """The task that an env's name stands for, as presets spell it. None if it is not this suite's."""
        prefix, _, task = name.partition("/")
        return task if prefix.lower() == cls.prefix and task else None

    @classmethod
    def defaults_of(cls, name: str) -> dict[str, Any]:
        """The options that the name itself sets."""
        return {}

    @classmethod
    def suits_presets(cls, options: dict[str, Any]) -> bool:
        """False if these options change the task so much that its presets do not apply."""
        return True

    @classmethod
    def runs_on_cuda(cls, name: str, options: dict[str, Any]) -> bool:
        """Whether the task itself would run on a GPU, so that the presets for one suit it."""
        return False

    @classmethod
    def options_for(cls, trained: Spec) -> dict[str, Any]:
        """The options under which a task shows what a policy was trained on, where its spec tells them."""
        return {}

    @classmethod
    def library(cls, module: str | None = None) -> ModuleType:
        with importing_without_screen():
            return require(module or cls.module, cls.prefix)

    def tasks(self) -> Iterable[str]:
        raise NotImplementedError

    def find(self, task: str) -> str:
        """The suite's own spelling of a task."""
        known = {simplified(name): name for name in self.tasks()}
        if simplified(task) not in known:
            raise unknown(
                "env", f"{self.prefix}/{task}", [f"{self.prefix}/{name}" for name in known.values()]
            )
        return known[simplified(task)]

    def build(self, request: Request, frame_stack: int) -> Any:
        """A Gymnasium env, or an `Env` of the requested slots. It need not stack frames itself."""
        raise NotImplementedError

    def build_for_rendering(self, frame_stack: int) -> Any:
        """A Gymnasium env that gives single frames, and draws into arrays."""
        raise NotImplementedError


class GymnasiumTask(SuiteTask):
    """A subclass writes `make`."""

    is_batched = False

    def make(self, render_mode: str | None) -> Any:
        raise NotImplementedError

    def build(self, request: Request, frame_stack: int) -> Any:
        return self.make(None)

    def build_for_rendering(self, frame_stack: int) -> Any:
        return self.make("rgb_array")


def simplified(name: str) -> str:
    """Letter case, dashes and underscores make no difference to a name, and neither does a final -v0."""
    return name.lower().removesuffix("-v0").replace("-", "").replace("_", "")


def registered_by(package: str) -> list[str]:
    """The ids that a package has put into Gymnasium's registry."""
    return [name for name, spec in gymnasium.registry.items() if str(spec.entry_point).startswith(package)]

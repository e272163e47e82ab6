"""atari/GAME, and Gymnasium's ids for the same games."""

from functools import partial
from typing import Any

import torch

from reverie.core.errors import ReverieError, warn
from reverie.core.protocols import Env
from reverie.core.records import Spec
from reverie.envs.atari.ale import AleEnv, RenderedGame
from reverie.envs.atari.emulator.game import games
from reverie.envs.atari.games import FRAME_STACK, AtariProtocol, find_rom, game_of
from reverie.envs.atari.hardware import CPU, emulating_device, facts_of, has_cuda_compiler
from reverie.envs.atari.native import RAM_SIZE, NativeEnv, RenderedNativeGame
from reverie.envs.faults import describe_exception
from reverie.envs.registry import Request
from reverie.envs.suites.base import SuiteTask, simplified


class AtariTask(SuiteTask):
    prefix = "atari"
    module = "ale_py"
    example = "pong"
    Config = AtariProtocol
    evaluation_slots = 25
    machine_settings = ("env_kwargs.threads", "env_kwargs.consoles_per_block", "env_kwargs.on_cpu")
    own_limit = "max_frames"

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__(name, options)
        self.config = self.config.replace(backend=self._choose_backend())
        self.frame_stack = FRAME_STACK if self.config.obs_type == "screen" else 1

    @classmethod
    def task_of(cls, name: str) -> str | None:
        named = game_of(name)
        return None if named is None else named[0]

    @classmethod
    def defaults_of(cls, name: str) -> dict[str, Any]:
        named = game_of(name)
        return {} if named is None else {"sticky": named[1]}

    @classmethod
    def suits_presets(cls, options: dict[str, Any]) -> bool:
        return str(options.get("obs_type")).lower() != "ram"

    @classmethod
    def runs_on_cuda(cls, name: str, options: dict[str, Any]) -> bool:
        config = AtariProtocol(**{key: options[key] for key in ("backend", "on_cpu") if key in options})
        known = simplified(cls.task_of(name) or "") in map(simplified, games())
        return known and config.backend != "ale" and not config.on_cpu and has_cuda_compiler()

    @classmethod
    def options_for(cls, trained: Spec) -> dict[str, Any]:
        shape = trained.observation_space.shape or ()
        return {"obs_type": "ram"} if shape[-1:] == (RAM_SIZE,) else {}

    def find(self, task: str) -> str:
        return find_rom(task)

    def build(self, request: Request, frame_stack: int) -> Env:
        if self.config.backend == "ale":
            return AleEnv(self.task, self.config, request.num_envs, request.device, frame_stack)
        # An evaluation has few consoles, and one runs far faster on a CPU thread than on a GPU's.
        device = emulating_device(request.device, self.config.on_cpu or request.evaluating)
        build = partial(NativeEnv, self.task, self.config, request.num_envs, frame_stack=frame_stack)
        if device != CPU:
            try:
                env = build(device)
                # Its kernels are compiled when they are first launched.
                env.reset(0)
            except (ReverieError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                # Numba, NVVM, the linker and the driver each have errors of their own.
                warn(f"Atari is emulated on the CPU, as that fails on this GPU: {describe_exception(error)}.")
            else:
                return env
        return build(CPU)

    def build_for_rendering(self, frame_stack: int) -> RenderedGame | RenderedNativeGame:
        rendered = RenderedGame if self.config.backend == "ale" else RenderedNativeGame
        return rendered(self.task, self.config, stacked=frame_stack > 1)

    def _choose_backend(self) -> str:
        asked = self.config.backend
        if asked == "native" or (asked == "auto" and self.task in games()):
            facts_of(self.task)
            return "native"
        if self.config.obs_type == "ram":
            raise ReverieError(
                f"obs_type 'ram' needs Reverie's emulator and one of its {len(games())} standard games. "
                f"Here {self.task} would run on ale-py, whose vector env gives only screens."
            )
        if asked == "auto":
            warn(
                f"{self.task} runs on ale-py: Reverie's own emulator is proven on the {len(games())} "
                "standard games only. Set the env option backend to 'ale' to silence this."
            )
        return "ale"

"""First figures, compiling included: a small agent, the emulator held to ale-py, and PPO on Pong."""

import time
from collections.abc import Callable, Iterator

import ale_py
import torch

import reverie as rv
from benchmarks.gpu import emulator
from benchmarks.gpu.runs import PONG, arm_of, speed, time_training
from benchmarks.gpu.size import Size
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE
from reverie.envs.atari import Consoles

COMPARED_FRAMES = 200


def measure(size: Size) -> Iterator[Arm]:
    label = "PPO's steps a second on 4,096 CartPoles"
    settings = {"preset": "none", "num_envs": 4096, "rollout_steps": 131_072, "batch_size": 16_384}
    yield time_training(arm_of("ppo", "CartPole-v1", size, label, **settings), size, 2**21)
    yield _timed("Seconds to compile the emulator's frames, and to match ale-py", lambda: _compare(size))
    yield _timed("Seconds to compile the env's step, and to make start states", lambda: _first_step(size))
    count = size.smoke_consoles
    arm = emulator.time_ours("pong", count, None, emulator.drifted("pong", count, size), size)
    arm.label = f"Steps a second of {count:,} consoles"
    yield arm
    label = "PPO's steps a second on Pong"
    yield time_training(arm_of("ppo", PONG, size, label, preset="atari-gpu"), size, 2**19)


def _timed(label: str, work: Callable[[], object]) -> Arm:
    began = time.perf_counter()
    work()
    trial = Trial(seed=0, steps=0, seconds=round(time.perf_counter() - began, 2))
    return Arm(library=REVERIE, agent="", env=PONG, label=label, settings={}, trials=[trial])


def _compare(size: Size) -> None:
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(ale_py.roms.get_rom_path("pong"))
    ours = Consoles("pong", 1, size.device)
    for frame, index in enumerate(torch.randint(len(ours.minimal_actions), [COMPARED_FRAMES]).tolist()):
        ale.act(ale.getMinimalActionSet()[index])
        ours.act([index])
        for found, expected in [(ours.ram, ale.getRAM()), (ours.screen, ale.getScreen())]:
            if not torch.equal(found[0].cpu(), torch.from_numpy(expected)):
                raise SystemExit(f"The emulator differs from ale-py after frame {frame}.")


def _first_step(size: Size) -> None:
    rv.make_env(PONG, device=size.device).reset(0).reward.cpu()


def report(arms: list[Arm]) -> str:
    figures = [speed(arm) if arm.trials[0].steps else arm.trials[0].seconds for arm in arms]
    lines = [f"| {arm.label} | {figure:,.0f} |" for arm, figure in zip(arms, figures, strict=True)]
    return "\n".join(["| Smoke test | Figure |", "|---|---|", *lines])

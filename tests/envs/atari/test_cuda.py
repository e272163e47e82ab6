"""The CUDA back end, held to the CPU's results."""

import os
import subprocess
import sys

import pytest
import torch

import reverie as rv
from reverie.envs.atari import Consoles
from reverie.envs.atari.emulator.game import games
from tests.envs.marks import emulates


def without_gpu(check, **environment):
    command = [sys.executable, "-m", "tests.envs.atari.without_gpu", check]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.long
def test_the_kernels_compile_to_ptx():
    result = without_gpu("compile_ptx")
    assert result.stdout.splitlines() == [f"{name}_kernel True True" for name in ("play", "emulate", "show")]
    assert "Compiling the Atari emulator for CUDA" in result.stderr


@emulates
def test_the_simulated_kernels_equal_the_cpus():
    assert without_gpu("simulate", NUMBA_ENABLE_CUDASIM="1").stdout == "equal\n"


@pytest.mark.gpu
@pytest.mark.parametrize("game", games())
def test_consoles_on_a_gpu_equal_the_cpus(game):
    host, gpu = Consoles(game, 5), Consoles(game, 5, "cuda", consoles_per_block=2)
    for frame in range(300):
        indices = torch.randint(len(host.minimal_actions), (5,))
        assert torch.equal(gpu.act(indices.cuda()).cpu(), host.act(indices))
        if frame == 200:
            for consoles in (host, gpu):
                consoles.reset([True, False, True, False, False])
        for name in ("ram", "screen", "lives", "game_over"):
            assert torch.equal(getattr(gpu, name).cpu(), getattr(host, name)), (name, frame)


@pytest.mark.gpu
@pytest.mark.parametrize("game", games())
def test_the_env_on_a_gpu_equals_the_cpus(game):
    options = {"num_envs": 5, "sticky": 0.25, "life_loss": True, "max_frames": 302}
    host, gpu = (rv.make_env(f"atari/{game}", device=device, **options) for device in ("cpu", "cuda"))
    expected, step = host.reset(0), gpu.reset(0)
    for _ in range(100):
        for name in ("obs", "reward", "cont", "first", "last"):
            assert torch.equal(getattr(step, name).cpu(), getattr(expected, name)), name
        action = torch.randint(int(host.spec.action_space.n), (5,))
        expected, step = host.step(action), gpu.step(action.cuda())


@pytest.mark.gpu
def test_a_step_follows_pytorchs_stream_and_never_waits_for_it():
    host, gpu = (rv.make_env("atari/pong", num_envs=8, device=device) for device in ("cpu", "cuda"))
    host.reset(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu.reset(0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            steps = [gpu.step(torch.full([8], 2, device="cuda")) for _ in range(20)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        last = steps[-1].obs.cpu()
    assert torch.equal(last, [host.step(torch.full([8], 2)) for _ in range(20)][-1].obs)

"""The CUDA back end, held to the CPU's results."""

import os
import subprocess
import sys
from itertools import chain

import pytest
import torch

import reverie as rv
from reverie.envs.atari import Consoles
from reverie.envs.atari.emulator.game import games
from reverie.envs.atari.starts import play_starts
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


def differing_games(play):
    """`play(game, device)` yields tensors. One console is slow on a GPU, so all games run side by side."""
    streams = {game: torch.cuda.Stream() for game in games()}
    found = {game: [] for game in games()}
    plays = {game: play(game, "cuda") for game in games()}
    while plays:
        for game in list(plays):
            with torch.cuda.stream(streams[game]):
                if (tensors := next(plays[game], None)) is None:
                    del plays[game]
                else:
                    found[game] += tensors
    torch.cuda.synchronize()
    return [
        game
        for game in games()
        if not all(
            torch.equal(ours.cpu(), expected)
            for ours, expected in zip(found[game], chain.from_iterable(play(game, "cpu")), strict=True)
        )
    ]


def random_actions(choices, ticks, device):
    return torch.randint(choices, (ticks, 5), generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.gpu
def test_consoles_on_a_gpu_equal_the_cpus():
    def play(game, device):
        # This leaves the loaded game in the cache.
        Consoles(game, 1)
        consoles = Consoles(game, 5, device, consoles_per_block=2)
        for indices in random_actions(len(consoles.minimal_actions), 200, device):
            yield [consoles.act(indices), consoles.ram, consoles.screen, consoles.lives]

    assert differing_games(play) == []


@pytest.mark.gpu
def test_the_env_on_a_gpu_equals_the_cpus():
    def play(game, device):
        options = {"num_envs": 5, "sticky": 0.25, "life_loss": True, "max_frames": 302}
        # This leaves the start states in the cache.
        rv.make_env(f"atari/{game}", **options)
        env = rv.make_env(f"atari/{game}", device=device, **options)
        assert getattr(env, "can_be_captured", False) == (device == "cuda")
        step = env.reset(0)
        for action in random_actions(int(env.spec.action_space.n), 100, device):
            yield [step.obs, step.reward, step.cont, step.first, step.last]
            step = env.step(action)

    assert differing_games(play) == []


@pytest.mark.gpu
@pytest.mark.parametrize("game", ["breakout", "ms_pacman"])
def test_start_states_from_a_gpu_equal_the_cpus(game):
    gpu, cpu = (play_starts(game, 100, True, False, torch.device(device)) for device in ("cuda:0", "cpu"))
    torch.testing.assert_close(gpu, cpu, rtol=0, atol=0)


@pytest.mark.gpu
def test_the_cpu_emulates_if_the_gpus_kernel_fails(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr("reverie.envs.atari.emulator.on_cuda.OnCuda.launch", fail)
    with pytest.warns(rv.ReverieWarning, match="emulated on the CPU.*no kernel image"):
        env = rv.make_env("atari/pong", device="cuda")
    assert torch.equal(env.reset(0).obs, rv.make_env("atari/pong").reset(0).obs.cuda())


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

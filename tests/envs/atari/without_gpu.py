"""What can be checked of the CUDA back end with no GPU: python -m tests.envs.atari.without_gpu CHECK

Each check changes Numba for the whole process, so it runs in one of its own.
"""

import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import numba
import numpy as np
import torch

import reverie as rv
from reverie.envs.atari import Consoles, consoles, native
from reverie.envs.atari.emulator import jobs
from reverie.envs.atari.emulator.cuda_import import cuda
from reverie.envs.atari.emulator.on_threads import OnThreads
from reverie.envs.atari.hardware import CPU

if os.environ.get("NUMBA_ENABLE_CUDASIM"):
    # The simulator compiles nothing, and refuses the compiler's options.
    simulated_jit = cuda.jit
    cuda.jit = lambda function, forceinline=None, lto=None, **options: simulated_jit(function, **options)
on_cuda = importlib.import_module("reverie.envs.atari.emulator.on_cuda")


class Simulated(on_cuda.OnCuda):
    """The real launch, on host memory. A recarray gives a record's fields as attributes, as Numba does."""

    def empty(self, shape, dtype):
        return OnThreads(1).empty(shape, dtype)

    def share(self, memory):
        array = OnThreads(1).share(memory)
        return array.view(np.recarray) if array.dtype.names else array

    def _stream(self):
        return 0


def simulate():
    """Two consoles in a block of three, from the middle of a game."""
    actions = torch.tensor([11, 4])
    backend = Simulated(CPU, consoles_per_block=3)
    expected = Consoles("seaquest", 2)
    for _ in range(200):
        expected.act(actions)
    with mock.patch.object(consoles, "open_backend", return_value=backend):
        simulated = expected.clone()
    torch.testing.assert_close(simulated.act(actions), expected.act(actions))
    torch.testing.assert_close(simulated.save()["consoles"], expected.save()["consoles"], rtol=0, atol=0)
    assert torch.equal(simulated.screen, expected.screen)

    options = {"sticky": 0.5, "max_frames": 202}
    env = rv.make_env("atari/breakout", **options)
    with mock.patch.object(native, "open_backend", return_value=backend):
        twin = rv.make_env("atari/breakout", **options)
    env.reset(0)
    for _ in range(50):
        env.step(torch.tensor([1]))
    twin.load_state_dict(env.state_dict())
    for ends in (True, False):
        step, simulated_step = (each.step(torch.tensor([2])) for each in (env, twin))
        assert step.last == ends
        for name in ("obs", "reward", "cont", "first", "last", "ready"):
            assert torch.equal(getattr(simulated_step, name), getattr(step, name)), name
        for part in ("consoles", "slots", "stacks"):
            torch.testing.assert_close(twin.state_dict()[part], env.state_dict()[part], rtol=0, atol=0)
    print("equal")


class Compiling(OnThreads):
    """Compiles the CUDA kernel for the very arguments of a launch."""

    def launch(self, job, count, arguments):
        types = numba.typeof((count, arguments)).types
        for kernel in [on_cuda.KERNELS[job], on_cuda.SHOW][: 1 + (job is jobs.step)]:
            ptx, _ = cuda.compile_ptx(kernel.py_func, types, cc=(9, 0))
            print(kernel.py_func.__name__, ".visible .entry" in ptx, ".target sm_90" in ptx)


def compile_ptx():
    bare = Consoles("pong", 1)
    rv.make_env("atari/pong")
    gpu = SimpleNamespace(compute_capability=(9, 0))
    with (
        mock.patch("numba.cuda.dispatcher.get_current_device", return_value=gpu),
        mock.patch.object(consoles, "open_backend", return_value=Compiling(1)),
        mock.patch.object(native, "open_backend", return_value=Compiling(1)),
    ):
        bare.clone().act([0])
        rv.make_env("atari/pong").reset(0)


if __name__ == "__main__":
    {"simulate": simulate, "compile_ptx": compile_ptx}[sys.argv[1]]()

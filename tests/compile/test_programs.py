"""Whole functions: fusion, control flow, the calls of Python in between, threads and other processors."""

import re
import signal
import struct
import threading
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
import torch

from reverie.compile import control
from reverie.compile.kernels import Kernel
from reverie.compile.loops import Signature
from reverie.compile.machine import Machine, host
from reverie.compile.program import Program
from reverie.core.devices import using_threads
from tests.compile.helpers import Cases, check, own_width_by_default


def kernels_of(program):
    return [each for each in program.instructions if isinstance(each, Kernel)]


def random_view(cases, x):
    """Of a 6 by 12 tensor, another of that shape on some of the same memory."""
    return cases.choice(
        [x, x, x[:1].expand(6, 12), x[:, 3:4].expand(6, 12), x.reshape(12, 6).T, x.view(4, 18).view(6, 12)]
    )


def random_step(cases, pool):
    a, b, target = (cases.choice(pool) for _ in range(3))
    a, b = random_view(cases, a), random_view(cases, b)
    cut = cases.randint(1, 5)
    return cases.choice(
        [
            lambda: (a + b).clamp(-3, 3),
            lambda: torch.where(a > b, a, -b),
            lambda: a - b.sum(cases.randrange(2), keepdim=True).clamp(-3, 3),
            lambda: (a @ b.T @ a).clamp(-3, 3),
            lambda: a.cumsum(cases.randrange(2)).clamp(-3, 3),
            lambda: target.copy_(a.clone()),
            lambda: target.neg_(),
            lambda: (target[:cut].copy_(a[-cut:] * 1), target)[1],
            lambda: (target[:, ::2].fill_(cut), target)[1],
            lambda: target.index_copy_(0, torch.arange(cut), b[-cut:].clone()),
            lambda: torch.cat([a[:, cut:], b[:, :cut]], 1),
            lambda: torch.full((6, 12), float(cut)),
        ]
    )().contiguous()


@own_width_by_default
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 500), marks=pytest.mark.long)])
def test_random_programs_with_aliases_and_writes_in_place(seeds, width):
    """Small whole numbers keep every sum exact, so any difference is a wrong order or a reused buffer."""
    for seed in seeds:

        def program(*pool, seed=seed):
            cases, pool = Cases(seed), list(pool)
            for _ in range(20):
                pool.append(random_step(cases, pool))
            return cases.sample(pool, 3)

        tensors = [torch.randint(-3, 4, (6, 12)).float() for _ in range(2)]
        check(program, *tensors, width=width, rtol=0, atol=0, runs=2)


def test_a_layer_is_one_kernel_and_a_chain_of_maps_another():
    x, weight, bias = torch.randn(9, 16), torch.randn(16, 16), torch.randn(16)
    program = Program(lambda: (torch.addmm(bias, x, weight).relu().exp() * 2 + x).tanh())
    assert [kernel.product is not None for kernel in kernels_of(program)] == [True, False]
    assert [len(kernel.stores) for kernel in kernels_of(program)] == [1, 1]


def test_what_nothing_reads_is_dropped():
    x = torch.randn(9, 9)
    assert kernels_of(Program(lambda: [(x @ x).exp().sum(), None][1])) == []


def test_a_long_chain_reuses_its_buffers():
    x = torch.randn(32, 32) / 8

    def chain():
        y = x
        for _ in range(50):
            y = y @ x
        return y

    assert Program(chain).result.untyped_storage().nbytes() == 2 * x.nbytes


def collatz(number, steps, peaks):
    """Uses every kind of control flow, and a value from before the loops within them."""
    three = number * 0 + 3
    for _ in control.until(lambda: number == 1):
        is_odd = number % 2 == 1
        control.when(is_odd, lambda: number.mul_(three).add_(1))
        control.when(~is_odd, lambda: number.floor_divide_(2))
        steps += 1
        for round_number in control.repeat(steps % 3):
            last = control.pick(peaks, round_number) + number
            peaks.clamp_(min=last % 100)
    return steps * 2


@pytest.mark.parametrize("start", [2, 7, 27])
def test_branches_and_loops(start):
    check(collatz, torch.tensor(start), torch.tensor(0), torch.zeros(3, dtype=torch.int64), runs=2)


def test_a_result_of_a_loops_last_round_outlives_the_loop():
    def last_square(x):
        for number in control.repeat(3):
            square = (x + number) @ x
        return square + 1

    check(last_square, torch.randn(8, 8), atol=1e-5)


@pytest.mark.parametrize("length", [1, 5])
def test_scan(length):
    def fibonacci(pair, rows):
        def step(state, row):
            return (state[1], state[0] + state[1] + row["extra"]), {"value": state[0]}

        return control.scan(step, (pair[0], pair[1]), {"extra": rows}, length)

    check(fibonacci, torch.randn(2, 3), torch.randn(length, 3), runs=2)


def test_python_on_the_host_sees_and_changes_tensors_and_generators():
    def function(x):
        def on_host():
            x.add_(float(x[0] > 0) + torch.rand(()))

        for _ in control.repeat(3):
            x.copy_(x.flip(0) - torch.rand(4))
            control.on_host(on_host)

    check(function, torch.randn(4), runs=2)


def test_an_error_on_the_host_comes_through_and_the_program_can_run_again():
    count = torch.tensor(0)

    def function():
        count.add_(1)
        control.on_host(lambda: 1 / (int(count) - 1))
        count.add_(10)

    program = Program(function)
    with pytest.raises(ZeroDivisionError):
        program.run()
    program.run()
    assert count == 12


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: bool(x[0]),
    ],
)
def test_a_function_that_reads_a_value_is_refused_and_changes_nothing(read):
    x = torch.ones(3)
    with pytest.raises(control.Obstacle, match=r"test_programs\.py\) (reads a tensor's values|selects)"):
        Program(lambda: read(x.add_(1)))
    assert x.tolist() == [1, 1, 1]


def test_tensors_that_overlap_through_numpy_are_refused():
    memory = torch.zeros(8).numpy()
    first, second = torch.from_numpy(memory), torch.from_numpy(memory[2:])
    with pytest.raises(control.Obstacle, match="share part of their memory"):
        Program(lambda: first.add_(1)[:6] + second)


def test_an_endless_loop_lets_a_signals_handler_run():
    stop, rounds = torch.tensor(False), torch.tensor(0)

    def spin():
        for _ in control.until(lambda: stop):
            rounds.add_(1)

    program = Program(spin)
    before = signal.signal(signal.SIGUSR1, lambda *_: stop.fill_(True))
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        timer.start()
        program.run()
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)
    assert rounds > 0
    assert stop


def test_denormals_are_flushed_within_a_call_only():
    tiny = torch.full((3,), 1e-30)
    assert Program(lambda: tiny * 1e-10).run().tolist() == [0, 0, 0]
    assert (tiny * 1e-10).min() > 0


def test_threads_change_no_bit():
    left, right = torch.randn(2, 150, 200), torch.randn(2, 200, 170)
    program = Program(lambda: (left @ right).relu() @ right.mT)
    with using_threads(1):
        alone = program.run().clone()
    with using_threads(3):
        for _ in range(30):
            program.result.zero_()
            assert torch.equal(program.run(), alone)
    torch.testing.assert_close(alone, (left @ right).relu() @ right.mT, rtol=1e-4, atol=1e-2)
    assert sum(thread.name.endswith("(_serve)") for thread in threading.enumerate()) >= 2


@pytest.mark.parametrize(
    ("triple", "name", "width", "elf_machine", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 4, 183, r"fmla\s+v\d+\.4s"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 16, 62, r"vfmadd\d+ps.*zmm"),
    ],
)
def test_code_for_other_processors_is_emitted(triple, name, width, elf_machine, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor = replace(host().processor, triple=triple, name=name, features="", width=width, accumulators=24)
    machine = Machine(processor)
    x, weight = torch.randn(37, 70), torch.randn(70, 70, requires_grad=True)
    rows = torch.randint(37, (20,))
    program = Program(
        lambda: torch.autograd.grad((x[rows] @ weight).tanh().softmax(1).cumsum(0).sin().sum(), weight)
    )
    texts = [machine.kernel_text(Signature(kernel), "kernel") for kernel in kernels_of(program)]
    for text in [machine.runtime_text(), *texts]:
        assert struct.unpack_from("<H", machine.compile(text), 18) == (elf_machine,)
    product = next(text for text in texts if "alloca" in text)
    assert re.search(instruction, machine._target.emit_assembly(llvm.parse_assembly(product)))


@pytest.mark.parametrize("name", ["products", "reductions"])
def test_vectors_wider_than_the_processors_give_the_same(name):
    """LLVM splits them, so the tiles and tails of AVX-512 are tried on any processor."""
    wide = Machine(replace(host().processor, width=16, accumulators=24))
    cases = Cases(name)
    for extent in (5, 16, 37, 70, 130):
        x, y = cases.tensor([extent, 29]), cases.tensor([29, extent])
        function = (
            (lambda x=x, y=y: (x @ y, y @ x))
            if name == "products"
            else (lambda x=x: (x.sum(0), x.T.tanh().sum(1)))
        )
        torch.testing.assert_close(Program(function, wide).run(), function(), rtol=1e-4, atol=1e-3)


def test_what_pytorch_would_refuse_is_not_compiled():
    whole = torch.zeros(3, dtype=torch.int64)
    for wrong in (lambda: whole.add_(0.5), lambda: whole.add_(torch.ones(2, 3, dtype=torch.int64))):
        with pytest.raises(ValueError, match=r"in place|does not fit"):
            Program(wrong)

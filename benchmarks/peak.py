"""The most fp32 arithmetic that one core can do: a loop of independent multiply-adds in registers."""

import ctypes
import time

import llvmlite.binding as llvm

# Lanes and running sums that fill the pipelines of AVX-512, AVX2 and NEON, and fit in their registers.
SHAPES = ((16, 16), (8, 12), (4, 24))
ROUNDS = 500_000
# Each takes milliseconds, so that some run undisturbed on a busy machine.
REPEATS = 30


def peak_flops() -> float:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return max(_flops(lanes, sums) for lanes, sums in SHAPES)


def _flops(lanes: int, sums: int) -> float:
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=3
    )
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_loop(lanes, sums)), machine) as engine:
        engine.finalize_object()
        loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("loop"))
        zeros = (ctypes.c_float * lanes)()
        seconds = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            loop(zeros)
            seconds.append(time.perf_counter() - began)
    return 2 * lanes * sums * ROUNDS / min(seconds)


def _loop(lanes: int, sums: int) -> str:
    """Loads and stores are volatile, so that LLVM can neither merge the sums nor drop them."""
    vector = f"<{lanes} x float>"
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"
    each = range(sums)
    lines = [
        f"declare {fma}({vector}, {vector}, {vector})",
        "define void @loop(ptr %data) {",
        "entry:",
        f"%x = load volatile {vector}, ptr %data, align 4",
        *(f"%first{i} = load volatile {vector}, ptr %data, align 4" for i in each),
        "br label %body",
        "body:",
        "%round = phi i64 [0, %entry], [%next, %body]",
        *(f"%old{i} = phi {vector} [%first{i}, %entry], [%new{i}, %body]" for i in each),
        *(f"%new{i} = call {fma}({vector} %x, {vector} %x, {vector} %old{i})" for i in each),
        "%next = add i64 %round, 1",
        f"%done = icmp eq i64 %next, {ROUNDS}",
        "br i1 %done, label %end, label %body",
        "end:",
        *(f"store volatile {vector} %new{i}, ptr %data, align 4" for i in each),
        "ret void",
        "}",
    ]
    return "\n".join(lines)

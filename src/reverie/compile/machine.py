"""Compiles LLVM IR for one kind of processor, and loads the code into this process."""

import ctypes
import hashlib
import platform
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import llvmlite.binding as llvm

from reverie.compile import cache as disk
from reverie.compile.builder import Builder
from reverie.compile.control import Obstacle
from reverie.compile.kernels import Kernel
from reverie.compile.loops import LoopNest, Signature
from reverie.compile.products import TiledProduct

HERE = Path(__file__).parent
ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# The disk is looked over after the first kernel that a process writes, and again after so many.
WRITES_BETWEEN_TRIMS = 2000
# Each takes a few of the memory maps that a process may have.
MOST_KERNELS = 4000


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str
    width: int
    """The float32 lanes of a vector."""
    accumulators: int
    """The vector registers that a product's tile may take."""

    @property
    def has_bf16(self) -> bool:
        return "+avx512bf16" in self.features.split(",")

    @classmethod
    def of_host(cls) -> "Processor":
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        if triple.partition("-")[0] not in ARCHITECTURES:
            raise Obstacle(f"there is no compiler for {platform.machine()} processors")
        features = llvm.get_host_cpu_features()
        if not triple.startswith("x86"):
            sizes = (4, 24)
        else:
            sizes = (16, 24) if features.get("avx512bw") else (8, 12) if features.get("avx2") else (4, 12)
        return cls(triple, llvm.get_host_cpu_name(), features.flatten(), *sizes)


class Machine:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._target = self._new_target()
        self._addresses: dict[str, int] = {}
        self._writes = 0
        self._lock = threading.Lock()
        sources = [path.read_bytes() for path in sorted(HERE.iterdir()) if path.suffix in (".py", ".ll")]
        self._version = hashlib.sha256(
            repr((processor, llvm.llvm_version_info, sources)).encode()
        ).hexdigest()

    def address_of(self, signature: Signature) -> int:
        if signature.key not in self._addresses:
            name = self._load(signature.key, lambda name: self.kernel_text(signature, name))
            self._addresses[signature.key] = self._engine.get_function_address(name)
        return self._addresses[signature.key]

    def routine(self, name: str) -> int:
        """The address of a function of runtime.ll."""
        if name not in self._addresses:
            self._addresses[name] = self._runtime.get_function_address(name)
        return self._addresses[name]

    @cached_property
    def interpret(self) -> Callable[[int, int], int]:
        return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(self.routine("interpret"))

    def plan_for(self, kernel: Kernel) -> LoopNest | TiledProduct:
        if kernel.product is None:
            return LoopNest(kernel, self.processor.width)
        return TiledProduct(kernel, self.processor.width, self.processor.accumulators)

    def kernel_text(self, signature: Signature, name: str) -> str:
        builder = Builder(self.processor.has_bf16)
        self.plan_for(signature.kernel).write(builder, signature)
        return "\n".join([builder.text(name), *sorted(builder.declarations)])

    def runtime_text(self) -> str:
        names = ("runtime", ARCHITECTURES[self.processor.triple.partition("-")[0]])
        return "\n".join((HERE / f"{name}.ll").read_text(encoding="utf-8") for name in names)

    def compile(self, text: str) -> bytes:
        """The IR is already on vectors, so of LLVM's passes it needs only the code generator's."""
        bits = 32 * self.processor.width
        attributes = (
            f'attributes #0 = {{nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"}}'
        )
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(f"{text}\n{attributes}", context) as module,
        ):
            module.triple = self.processor.triple
            module.data_layout = str(self._target.target_data)
            module.verify()
            return self._target.emit_object(module)

    def _load(self, key: str, write_text: Callable[[str], str]) -> str:
        name = "k" + hashlib.sha256((self._version + key).encode()).hexdigest()[:32]
        with self._lock:
            code = disk.read(name)
            if code is None:
                code = self.compile(write_text(name))
                disk.write(name, code)
                if self._writes % WRITES_BETWEEN_TRIMS == 0:
                    disk.trim()
                self._writes += 1
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        return name

    @cached_property
    def _runtime(self) -> llvm.ExecutionEngine:
        self._load("runtime", lambda _: self.runtime_text())
        return self._engine

    @cached_property
    def _engine(self) -> llvm.ExecutionEngine:
        return llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._new_target())

    def _new_target(self) -> llvm.TargetMachine:
        processor = self.processor
        target = llvm.Target.from_triple(processor.triple)
        return target.create_target_machine(cpu=processor.name, features=processor.features, opt=2, jit=True)


def host() -> Machine:
    """Code is freed only with its machine, once no program uses that. So a full one is left for a new one."""
    if len(_current_host()._addresses) > MOST_KERNELS:
        _current_host.cache_clear()
    return _current_host()


@cache
def _current_host() -> Machine:
    return Machine(Processor.of_host())

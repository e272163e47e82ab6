"""python -m benchmarks.gpu [PART ...] [--out FOLDER] [--show] [--tiny]"""

import argparse
import importlib
import importlib.util
import multiprocessing
import time
from pathlib import Path
from types import ModuleType

import psutil
import torch

from benchmarks import results
from benchmarks.gpu import record
from benchmarks.gpu.size import TINY, Size

PARTS = ("smoke", "tests", "emulator", "training", "pong", "choice", "sac", "scaling")
"""In the order of their value."""
NEEDED = ("ale_py", "gymnasium", "numba", "numba_cuda", "platformdirs", "pytest", "tomli_w", "xdist")
MOST_SECONDS = 470


def module_of(part: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.gpu.{'card_tests' if part == 'tests' else part}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, default=results.FOLDER, help=f"the folder of {record.NAME}")
    parser.add_argument("--show", action="store_true", help="print the stored results, and measure nothing")
    parser.add_argument("--tiny", action="store_true", help="try the check itself, on the CPU")
    arguments = parser.parse_args()
    for part in set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {part}; choose from {', '.join(PARTS)}")
    if arguments.show:
        for part, arms in record.arms_of(arguments.out).items():
            if part in (arguments.parts or PARTS):
                print(f"\n{part}\n\n{module_of(part).report(arms)}")
        return
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        parser.error(f"it needs {', '.join(missing)}. See 'Checking a GPU' in docs/gpu.md")
    if arguments.tiny and arguments.out.resolve() == results.FOLDER.resolve():
        parser.error("--tiny needs --out, so that its figures do not replace a GPU's")
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no CUDA device")
    size = TINY if arguments.tiny else Size()
    if failed := [part for part in arguments.parts or PARTS if not run_apart(part, size, arguments.out)]:
        raise SystemExit(f"These parts failed: {', '.join(failed)}.")


def run_apart(part: str, size: Size, folder: Path, seconds: float = MOST_SECONDS) -> bool:
    """A fault on a GPU spoils its whole process, and the next part must not inherit it."""
    process = multiprocessing.get_context("spawn").Process(target=run, args=(part, size, folder))
    process.start()
    process.join(seconds)
    if process.is_alive():
        print(f"\n{part} is stopped after {seconds:.0f} s. What it has measured is kept.", flush=True)
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()
        process.join()
    return process.exitcode == 0


def run(part: str, size: Size, folder: Path) -> None:
    module = module_of(part)
    device = "cpu" if size.device == "cpu" else torch.cuda.get_device_name()
    method = " ".join(str(module.__doc__).split())
    began = time.perf_counter()
    arms = []
    for arm in module.measure(size):
        arms.append(arm)
        record.add(folder, device, part, method, time.perf_counter() - began, arms)
    if hasattr(module, "plot"):
        module.plot(arms, folder / f"gpu_{part}.png")
    print(f"\n{part} ({time.perf_counter() - began:.0f} s)\n\n{module.report(arms)}", flush=True)
    if part == "tests" and not arms[0].trials[0].reached:
        raise SystemExit(1)


if __name__ == "__main__":
    # Under this name, a new process can find `run`.
    importlib.import_module("benchmarks.gpu.__main__").main()

"""python -m benchmarks.gpu [PART ...] [--out FOLDER] [--show] [--tiny]"""

import argparse
import importlib
import importlib.util
import time
from pathlib import Path
from types import ModuleType

import torch

from benchmarks import results
from benchmarks.gpu import record
from benchmarks.gpu.size import TINY, Size

PARTS = ("tests", "emulator", "training", "sac", "pong", "scaling")
NEEDED = ("ale_py", "numba", "numba_cuda", "pytest", "xdist")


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
        parser.error(
            f"it needs {', '.join(missing)}. Run: pip install -e '.[atari-cuda]' pytest pytest-xdist"
        )
    if arguments.tiny and arguments.out.resolve() == results.FOLDER.resolve():
        parser.error("--tiny needs --out, so that its figures do not replace a card's")
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no CUDA device")
    for part in arguments.parts or PARTS:
        run(part, TINY if arguments.tiny else Size(), arguments.out)


def run(part: str, size: Size, folder: Path) -> None:
    module = module_of(part)
    began = time.perf_counter()
    arms = module.measure(size)
    seconds = time.perf_counter() - began
    device = "cpu" if size.device == "cpu" else torch.cuda.get_device_name()
    record.add(folder, device, part, " ".join(str(module.__doc__).split()), seconds, arms)
    if hasattr(module, "plot"):
        module.plot(arms, folder / f"gpu_{part}.png")
    print(f"\n{part} ({seconds:.0f} s)\n\n{module.report(arms)}", flush=True)
    if part == "tests" and not arms[0].trials[0].reached:
        raise SystemExit("Tests failed, so nothing more is measured.")


if __name__ == "__main__":
    main()

"""The tests marked `gpu`, in several processes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu.size import Size
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE
from reverie.core.devices import usable_cores

ROOT = Path(__file__).parents[2]
# The processes take turns on the card, so more would only wait.
MOST_PROCESSES = 12
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def measure(size: Size) -> Iterator[Arm]:
    # The other test files import simulators that a machine with a card need not have.
    files = [path for path in sorted((ROOT / size.tests).rglob("test_*.py")) if _has_gpu_tests(path)]
    processes = min(usable_cores(), MOST_PROCESSES) if size.device != "cpu" else 0
    with tempfile.TemporaryDirectory() as folder:
        outcome = Path(folder) / "outcome.xml"
        options = [
            "-q",
            "-m",
            "gpu",
            f"--numprocesses={processes}",
            "--dist=worksteal",
            f"--junitxml={outcome}",
        ]
        subprocess.run(
            [sys.executable, "-m", "pytest", *options, *files],
            cwd=ROOT,
            env=os.environ | ONE_THREAD,
            check=False,
        )
        suite = ElementTree.parse(outcome).getroot()[0].attrib
    failed = int(suite["failures"]) + int(suite["errors"])
    skipped = int(suite["skipped"])
    counts = {"passed": int(suite["tests"]) - failed - skipped, "failed": failed, "skipped": skipped}
    trial = Trial(seed=0, steps=0, seconds=float(suite["time"]), reached=not failed, measures=counts)
    yield Arm(library=REVERIE, agent="", env="", settings={}, trials=[trial])


def _has_gpu_tests(path: Path) -> bool:
    return "pytest.mark.gpu" in path.read_text(encoding="utf-8")


def report(arms: list[Arm]) -> str:
    counts = arms[0].trials[0].measures
    return "Tests marked `gpu`: {passed} passed, {failed} failed, {skipped} skipped.".format(**counts)

"""Each extra does its job when it is installed alone: at its declared floors, and at its newest versions."""

import os
import shutil
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest

from tests.install.jobs import JOBS

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# PyTorch is gigabytes, so one release serves all. Ray is kept off the network through its private names.
HELD = [
    *(each.replace(">=", "==") for each in PROJECT["dependencies"] if each.startswith("torch")),
    *(each for each in (ROOT / "constraints.txt").read_text().splitlines() if each.startswith("ray=")),
]
OFFLINE = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


def uv(*words):
    program = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    command = [program, "--quiet", "--no-python-downloads", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    """Gives the one environment of each Python. The tests exchange its packages, and PyTorch stays."""
    folder = tmp_path_factory.mktemp("installs")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT)

    @cache
    def of(version):
        uv("venv", "--python", version, folder / version)
        python = folder / version / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        # `sync` removes whatever is not listed, so it must never fall back on another environment.
        assert python.is_file()
        return python, next(folder.glob("*.whl"))

    yield of
    shutil.rmtree(folder)


def test_every_extra_has_a_job():
    assert set(JOBS) == {None, *PROJECT["optional-dependencies"]} - {"dev"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("version", "resolution", "extra"),
    [
        *(("3.11", "lowest-direct", extra) for extra in JOBS),
        ("3.12", "lowest-direct", None),
        *(("3.12", "highest", extra) for extra in JOBS),
    ],
)
def test_it_works_alone(version, resolution, extra, interpreter, tmp_path):
    if shutil.which(f"python{version}") is None:
        pytest.skip(f"needs python{version} on the PATH")
    python, wheel = interpreter(version)
    (tmp_path / "held.txt").write_text("\n".join(HELD))
    choice = ["--resolution", resolution, "--constraint", tmp_path / "held.txt"]
    choice += ["--extra", extra] if extra else []
    uv("pip", "compile", ROOT / "pyproject.toml", "--python", python, "-o", tmp_path / "pins.txt", *choice)
    (tmp_path / "wheel.txt").write_text(wheel.as_uri())
    uv("pip", "sync", "--python", python, tmp_path / "pins.txt", tmp_path / "wheel.txt")
    variables = os.environ | OFFLINE | {"PYTHONPATH": str(ROOT)}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    # Without its bytecode, PyTorch would be compiled again for every job.
    for name in ("MLFLOW_TRACKING_URI", "PYTHONDONTWRITEBYTECODE"):
        variables.pop(name, None)
    command = [python, "-m", "tests.install.jobs", *filter(None, [extra])]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]

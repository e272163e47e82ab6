"""Whether this installation works: versions, devices, extras and rendering."""

import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import torch

from reverie.core.devices import free_memory, has_bf16, resolve_device, try_computing, usable_cores
from reverie.core.errors import ReverieError, install_hint
from reverie.doctor import probe
from reverie.envs.suites import SUITES
from reverie.experiment.report import versions

MOST_SECONDS = 60
MOST_AT_ONCE = 4
LONGEST_DETAIL = 300
SCREEN_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY")
# Some libraries have telemetry, which a mere check must not set off.
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "true"}
MUJOCO_FIX = "Without a screen, run `apt-get install libosmesa6`, or on a GPU set MUJOCO_GL=egl."
MODULES_OF_EXTRA: dict[str, tuple[str, ...]] = {suite.prefix: (suite.module,) for suite in SUITES} | {
    "atari": ("ale_py", "numba"),
    "atari-cuda": ("numba_cuda",),
    "box2d": ("Box2D",),
    "export": ("onnxruntime", "onnx", "onnxscript"),
    "gp": ("gpytorch",),
    "hub": ("huggingface_hub",),
    "minari": ("minari", "pyarrow", "h5py"),
    "mlflow": ("mlflow", "alembic", "sqlalchemy"),
    "mujoco": ("mujoco",),
    "ray": ("ray",),
    "sweep": ("optuna", "sklearn"),
    "video": ("imageio_ffmpeg", "imageio", "pygame"),
    "wandb": ("wandb",),
}


@dataclass(frozen=True)
class Health:
    state: Literal["ok", "missing", "broken"]
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Probe:
    """What `probe.py` is to do, and the extra that brings what it needs."""

    words: tuple[str, ...]
    extra: str
    hides_screen: bool = False
    fix: str = ""


@dataclass
class Installation:
    versions: dict[str, str | None]
    devices: dict[str, Health]
    extras: dict[str, Health]
    rendering: dict[str, Health]


def check_installation() -> Installation:
    extras = {extra: Probe(("modules", *names), extra) for extra, names in sorted(MODULES_OF_EXTRA.items())}
    return Installation(
        versions=versions() | {"system": platform.platform()},
        devices=devices(),
        extras=_run_all(extras),
        rendering=_run_all(rendering_probes()),
    )


def devices() -> dict[str, Health]:
    found = {"cpu": _device("cpu")}
    for kind in ("cuda", "mps", "npu"):
        found[kind] = _device(kind)
        if found[kind].state == "ok":
            others = [f"{kind}:{index}" for index in range(1, torch.accelerator.device_count())]
            found |= {name: _device(name) for name in others}
    return found


def _device(name: str) -> Health:
    try:
        device = resolve_device(name)
        try_computing(device)
        facts = [f"{free_memory(device) / 1e9:,.1f} GB free", "bf16" if has_bf16(device) else "no bf16"]
    except ReverieError:
        lacks_cuda = name == "cuda" and torch.version.cuda is None
        return Health(
            "missing", "this PyTorch was built without CUDA" if lacks_cuda else "PyTorch finds none"
        )
    except (RuntimeError, ImportError, OSError) as error:
        fix = "Install a PyTorch that suits this device and its driver."
        return Health("broken", " ".join(str(error).split())[:LONGEST_DETAIL], fix)
    if device.type == "cpu":
        facts.insert(0, f"{usable_cores()} cores")
    elif device.type == "cuda":
        facts.insert(0, torch.cuda.get_device_name(device))
    return Health("ok", ", ".join(facts))


def rendering_probes() -> dict[str, Probe]:
    """Only Linux can do without a screen. Where it has one, both ways are tried."""
    has_screen = sys.platform != "linux" or any(map(os.environ.get, SCREEN_VARIABLES))
    probes = {}
    if has_screen:
        probes["pygame"] = Probe(("pygame",), "video")
        probes["mujoco"] = Probe(("mujoco",), "mujoco", fix="Check the OpenGL driver, and MUJOCO_GL.")
    if sys.platform == "linux":
        probes["pygame, headless"] = Probe(("pygame",), "video", hides_screen=True)
        probes["mujoco, headless"] = Probe(("mujoco",), "mujoco", hides_screen=True, fix=MUJOCO_FIX)
    return probes | {"mp4": Probe(("ffmpeg",), "video")}


def _run_all(probes: dict[str, Probe]) -> dict[str, Health]:
    with ThreadPoolExecutor(min(usable_cores(), MOST_AT_ONCE)) as pool:
        return dict(zip(probes, pool.map(run_probe, probes.values()), strict=True))


def run_probe(task: Probe) -> Health:
    hidden = SCREEN_VARIABLES if task.hides_screen else ()
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    fix = task.fix or f"Uninstall the package that fails. {install_hint(task.extra)}"
    try:
        # -P keeps the probe's own folder from hiding a library of the same name.
        done = subprocess.run(
            [sys.executable, "-P", probe.__file__, *task.words],
            env=variables | OFFLINE,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Health("broken", f"no answer within {MOST_SECONDS} seconds", fix)
    # The libraries print too.
    answers = [line for line in done.stdout.splitlines() if line.startswith(probe.ANSWER)]
    if not answers:
        return Health("broken", f"it ended its process with the status {done.returncode}", fix)
    state, detail = json.loads(answers[-1].removeprefix(probe.ANSWER))
    fixes = {"ok": "", "missing": install_hint(task.extra), "broken": fix}
    return Health(state, detail[:LONGEST_DETAIL], fixes[state])

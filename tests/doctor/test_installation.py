import json
import os
import platform
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch

from reverie.cli.main import main
from reverie.doctor import installation
from reverie.doctor.installation import MODULES_OF_EXTRA, check_installation, rendering_probes, run_probe

FAULTS = {
    "raises": "raise OSError('libfoo.so: cannot open\\x1b[2J\\nshared object file')",
    "lacks": "import a_library_that_nobody_has",
    "dies": "import os; os._exit(139)",
    "quits": "raise SystemExit(0)",
    "chats": "print('Hello from the community', end='')",
}


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


def test_every_extra_is_known():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(MODULES_OF_EXTRA) == set(project["optional-dependencies"]) - {"dev"}


def test_broken_and_missing_extras_are_told_apart_and_end_nothing(libraries, monkeypatch, capsys):
    for name, source in FAULTS.items():
        (libraries / f"{name}.py").write_text(source)
    extras = {name: (name,) for name in FAULTS} | {"absent": ("json", "nowhere"), "real": ("filelock",)}
    monkeypatch.setattr(installation, "MODULES_OF_EXTRA", extras)
    monkeypatch.setattr(installation, "rendering_probes", lambda: {"mp4": rendering_probes()["mp4"]})
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    found = {name: (each["state"], each["detail"]) for name, each in report["extras"].items()}
    assert found == {
        "raises": ("broken", "OSError: libfoo.so: cannot open\x1b[2J shared object file"),
        "lacks": ("broken", "ModuleNotFoundError: No module named 'a_library_that_nobody_has'"),
        "dies": ("broken", "it ended its process with the status 139"),
        "quits": ("broken", "it ended its process with the status 0"),
        "chats": ("ok", ""),
        "absent": ("missing", "nowhere is not installed"),
        "real": ("ok", f"filelock {metadata.version('filelock')}"),
    }
    assert report["versions"]["python"] == platform.python_version()
    assert report["devices"]["cpu"]["state"] == report["rendering"]["mp4"]["state"] == "ok"
    assert report["devices"]["cuda"]["state"] == ("ok" if torch.cuda.is_available() else "missing")

    del extras["real"], extras["chats"]
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "pip install '.[absent]'" in text
    assert text.endswith("Broken: dies; lacks; quits; raises.\n")
    assert "\x1b" not in text


def test_an_import_that_hangs_is_given_up(libraries, monkeypatch):
    (libraries / "hangs.py").write_text("import threading; threading.Event().wait()")
    monkeypatch.setattr(installation, "MOST_SECONDS", 0.1)
    assert (
        run_probe(installation.Probe(("modules", "hangs"), "hangs")).detail == "no answer within 0.1 seconds"
    )


@pytest.mark.long
def test_rendering_works_without_a_screen(osmesa, monkeypatch):
    for name in ("SDL_VIDEODRIVER", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    # The headless probes must hide it, or they would look for a screen there.
    monkeypatch.setenv("WAYLAND_DISPLAY", "no-such-screen")
    probes = rendering_probes()
    assert {"pygame", "mujoco"} < set(probes)
    assert run_probe(probes["pygame, headless"]).detail == "drew 600 x 400 pixels"
    assert run_probe(probes["mujoco, headless"]).detail == "drew 64 x 48 pixels"


def test_a_renderer_that_cannot_work_gets_its_fix(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    health = run_probe(rendering_probes()["mujoco, headless"])
    assert health.state == "broken"
    assert "libosmesa6" in health.fix


@pytest.mark.long
def test_a_developers_installation_is_whole(osmesa):
    found = check_installation()
    assert {name: each for name, each in (found.extras | found.rendering).items() if each.state != "ok"} == {}

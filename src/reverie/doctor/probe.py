"""One check of the installation, as a program: a broken library may crash or hang whoever imports it.

`python -m reverie.doctor.probe` would import this package, and PyTorch with it. So it is run by its path.
"""

import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from importlib import metadata

from reverie.envs.screen import render_without_screen

ANSWER = "reverie-probe: "
SCENE = '<mujoco><worldbody><light pos="0 0 3"/><geom size="1" rgba="1 0 0 1"/></worldbody></mujoco>'


class Missing(Exception):
    """A library is not there at all."""


def _require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Missing(f"{module} is not installed")


def modules(*names: str) -> str:
    _require(*names)
    for name in names:
        importlib.import_module(name)
    owners = metadata.packages_distributions()
    packages = dict.fromkeys(package for name in names for package in owners.get(name, [])[:1])
    return ", ".join(f"{package} {metadata.version(package)}" for package in packages)


def pygame() -> str:
    _require("pygame")
    import gymnasium

    with gymnasium.make("CartPole-v1", render_mode="rgb_array") as env:
        env.reset(seed=0)
        frame: object = env.render()
    return _described(frame)


def mujoco() -> str:
    _require("mujoco")
    library = importlib.import_module("mujoco")
    model = library.MjModel.from_xml_string(SCENE)
    data = library.MjData(model)
    library.mj_forward(model, data)
    with library.Renderer(model, 48, 64) as renderer:
        renderer.update_scene(data)
        return _described(renderer.render())


def ffmpeg() -> str:
    _require("imageio_ffmpeg")
    return f"ffmpeg {importlib.import_module('imageio_ffmpeg').get_ffmpeg_version()}"


def _described(frame: object) -> str:
    import numpy as np

    pixels = np.asarray(frame)
    if pixels.min() == pixels.max():
        raise RuntimeError("the picture is blank")
    return f"drew {pixels.shape[1]} x {pixels.shape[0]} pixels"


CHECKS: dict[str, Callable[..., str]] = {each.__name__: each for each in (modules, pygame, mujoco, ffmpeg)}


def answer(check: str, *arguments: str) -> tuple[str, str]:
    render_without_screen()
    try:
        return "ok", CHECKS[check](*arguments)
    except Missing as lack:
        return "missing", str(lack)
    except Exception as error:
        return "broken", " ".join(f"{type(error).__name__}: {error}".split())


if __name__ == "__main__":
    print(f"\n{ANSWER}{json.dumps(answer(*sys.argv[1:]))}", flush=True)

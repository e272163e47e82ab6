"""One episode of a policy as an MP4 or a GIF."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw

from reverie.core.errors import ReverieError, install_hint, require, warn
from reverie.core.files import replacing
from reverie.flows.collector import Collector

# A GIF's frames are all held in memory until it is written.
MAX_FRAMES = {".gif": 1000, ".mp4": 30_000}
# Browsers slow a GIF down if its frames are shorter than this.
SHORTEST_GIF_FRAME_MS = 20
FindMask = Callable[[Any, Any], Any]
"""From an observation and its info to their action mask, or None."""
PANEL_WIDTH = 320
MARGIN = 24
BINS = 40
BACKGROUND = (18, 20, 28)
BAR = (110, 170, 255)
MEAN = (255, 200, 80)
TEXT = (220, 220, 220)


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in MAX_FRAMES:
        raise ReverieError(f"A video must end in .mp4 or .gif, and '{path}' does not.")
    if path.suffix.lower() == ".mp4":
        require("imageio_ffmpeg", "video")


def record_video(
    player: Any,
    env: gymnasium.Env,
    path: Path,
    seed: int,
    max_steps: int | None = None,
    find_mask: FindMask = lambda obs, info: None,
) -> None:
    """Film `player` for one episode, up to 1,000 frames of a GIF or 30,000 of an MP4."""
    steps = max_steps or MAX_FRAMES[path.suffix.lower()]
    _write(path, _play(player, env, seed, steps, find_mask), env)


def record_game(collector: Collector, env: Any, path: Path, seed: int, max_steps: int | None) -> None:
    """Film one game of the PettingZoo `env` that lies beneath the collector's own."""

    def frames() -> Iterator[np.ndarray]:
        collector.reset(seed)
        yield _render(env)
        while env.agents and collector.episodes.length.max() < (max_steps or math.inf):
            collector.tick()
            yield _render(env)

    _write(path, frames(), env)


def _write(path: Path, frames: Iterator[np.ndarray], env: Any) -> None:
    suffix = path.suffix.lower()
    frames = _cut(frames, suffix)
    fps = env.metadata.get("render_fps") or 30
    with replacing(path) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        write = _write_gif if suffix == ".gif" else _write_mp4
        write(partial, frames, fps)


def _cut(frames: Iterator[np.ndarray], suffix: str) -> Iterator[np.ndarray]:
    yield from islice(frames, MAX_FRAMES[suffix])
    if next(frames, None) is not None:
        advice = " An .mp4 holds more." if suffix == ".gif" else ""
        warn(
            f"The video ends before the episode does, at its limit of {MAX_FRAMES[suffix]:,} frames.{advice}"
        )


def _play(
    player: Any, env: gymnasium.Env, seed: int, steps: int, find_mask: FindMask
) -> Iterator[np.ndarray]:
    obs, info = env.reset(seed=seed)
    player.reset()
    panel = ReturnPanel()
    over = False
    for taken in range(steps + 1):
        # A final state need not allow any action.
        action = player.predict(obs, action_mask=None if over else find_mask(obs, info))
        returns = player.return_distribution()
        frame = _render(env)
        yield frame if returns is None else panel.beside(frame, *returns)
        if over or taken == steps:
            return
        obs, _, terminated, truncated, info = env.step(action)
        over = terminated or truncated


def _render(env: gymnasium.Env) -> np.ndarray:
    try:
        frame: Any = env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise ReverieError(f"Drawing this env needs the 'video' extra. {install_hint('video')}") from error
    except NotImplementedError:
        frame = None
    except Exception as error:
        # MuJoCo's error class cannot be named without importing MuJoCo.
        if "OpenGL" not in str(error):
            raise
        raise ReverieError(
            f"Drawing this env failed: {error}. Without a screen, set MUJOCO_GL=osmesa before Python starts."
        ) from error
    if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.shape[2] < 3:
        raise ReverieError("A video needs an env whose render() returns an RGB array, and this one does not.")
    return np.ascontiguousarray(frame[..., :3], dtype=np.uint8)


def _write_gif(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    images = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    duration = max(round(1000 / fps), SHORTEST_GIF_FRAME_MS)
    next(images).save(path, format="GIF", save_all=True, append_images=images, duration=duration, loop=0)


def _write_mp4(path: Path, frames: Iterator[np.ndarray], fps: float) -> None:
    ffmpeg = require("imageio_ffmpeg", "video")
    first = next(frames)
    height, width, _ = first.shape
    writer = ffmpeg.write_frames(
        str(path.absolute()), (width, height), fps=fps, macro_block_size=2, ffmpeg_log_level="error"
    )
    try:
        writer.send(None)
        writer.send(first)
        for frame in frames:
            writer.send(frame)
    finally:
        writer.close()


class ReturnPanel:
    """A histogram of an agent's return distribution. Its axis only widens, so that frames can be compared."""

    def __init__(self) -> None:
        self.low = math.inf
        self.high = -math.inf

    def beside(self, frame: np.ndarray, returns: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        height = max(len(frame), 6 * MARGIN)
        likely = returns[probabilities >= 0.01 * probabilities.max()]
        self.low = min(self.low, math.floor(likely.min()))
        self.high = max(self.high, math.ceil(likely.max()), self.low + 1)
        mass, _ = np.histogram(returns, BINS, (self.low, self.high), weights=probabilities)
        mean = float(returns @ probabilities)

        picture = Image.new("RGB", (frame.shape[1] + PANEL_WIDTH, height), BACKGROUND)
        picture.paste(Image.fromarray(frame))
        draw = ImageDraw.Draw(picture)
        left, span = frame.shape[1] + MARGIN, PANEL_WIDTH - 2 * MARGIN
        top, bottom = 2 * MARGIN, height - 2 * MARGIN
        for index, fraction in enumerate(mass / max(mass.max(), 0.25)):
            x = left + span * index / BINS
            draw.rectangle((x, bottom - fraction * (bottom - top), x + span / BINS - 2, bottom), fill=BAR)
        x = left + span * (mean - self.low) / (self.high - self.low)
        draw.line((x, top, x, bottom), fill=MEAN, width=2)
        draw.text((left, MARGIN / 2), f"Discounted return, mean {mean:.2f}", fill=TEXT, font_size=14)
        draw.text((left, bottom + 6), f"{self.low:g}", fill=TEXT, font_size=14)
        draw.text((left + span, bottom + 6), f"{self.high:g}", fill=TEXT, font_size=14, anchor="ra")
        return np.asarray(picture)

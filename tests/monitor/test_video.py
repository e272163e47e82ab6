import os
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import reverie as rv
from reverie.cli.main import main
from reverie.monitor.video import MAX_FRAMES
from tests.experiment.own_parts import Walk
from tests.quick import long, train


class Drawn(Walk):
    def render(self):
        return np.full((15, 21, 3), 30 * self.age, np.uint8)


def frames_of(path):
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]


@pytest.mark.parametrize("name", ["out.gif", "new folder/out.mp4"])
@pytest.mark.matrix(every=2)
def test_eval_films_a_task_that_trained_on_its_native_twin(tmp_path, name):
    train(tmp_path / "run", env="Pendulum-v1", max_episode_steps=6, frame_stack=2, steps=16)
    assert main(["eval", str(tmp_path / "run"), "--video", str(tmp_path / name)]) == 0
    frames = frames_of(tmp_path / name)
    assert [frame.shape for frame in frames] == [(500, 500, 3)] * 7
    assert not np.array_equal(frames[0], frames[-1])


@pytest.mark.parametrize("name", ["out.gif", "out.mp4"])
def test_an_own_env_with_odd_sides_is_filmed_frame_by_frame(tmp_path, name):
    rv.evaluate(train(tmp_path / "run", env=Walk, steps=8), Drawn, video=tmp_path / name)
    brightness = [frame.mean() for frame in frames_of(tmp_path / name)]
    assert brightness == pytest.approx(range(0, 240, 30), abs=5)


@pytest.mark.parametrize("limit", [10, long(1000)])
def test_a_gif_that_ends_before_its_episode_says_so(limit, tmp_path, monkeypatch):
    assert MAX_FRAMES[".gif"] == 1000
    monkeypatch.setitem(MAX_FRAMES, ".gif", limit)

    class Endless(Drawn):
        def step(self, action):
            self.age = (self.age + 1) % 8
            return self.observation_space.sample(), 0.0, False, False, {}

    run = train(tmp_path / "run", env=Walk, steps=8)
    with pytest.warns(rv.ReverieWarning, match=f"limit of {limit:,} frames. An .mp4"):
        rv.evaluate(run, Endless, episodes=1, max_episode_steps=limit + 1, video=tmp_path / "out.gif")
    assert len(frames_of(tmp_path / "out.gif")) == limit


def test_a_video_that_cannot_be_made_leaves_the_old_one(tmp_path):
    run = train(tmp_path / "run", env=Walk, steps=8)
    video = tmp_path / "out.gif"
    video.write_text("old")
    with pytest.raises(rv.ReverieError, match="RGB array"):
        rv.evaluate(run, Walk, video=video)
    with pytest.raises(rv.ReverieError, match="not live"):
        rv.evaluate(run, Drawn, live=True, video=video)
    with pytest.raises(rv.ReverieError, match="Could not write"):
        rv.evaluate(run, Drawn, video=video / "below.gif")
    assert video.read_text() == "old"
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["out.gif", "run"]


def without_graphics():
    graphics = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    return {name: value for name, value in os.environ.items() if name not in graphics}


@pytest.mark.long
def test_python_is_told_how_to_film_mujoco_without_a_screen(tmp_path):
    train(tmp_path / "run", env="InvertedPendulum-v5", steps=8)
    words = [sys.executable, "-c", "import reverie; reverie.evaluate('run', video='out.gif')"]
    result = subprocess.run(words, cwd=tmp_path, env=without_graphics(), capture_output=True, text=True)
    assert "ReverieError" in result.stderr
    assert "set MUJOCO_GL=osmesa" in result.stderr


@pytest.mark.long
def test_mujoco_is_filmed_without_a_screen(tmp_path, osmesa):
    train(tmp_path / "run", env="InvertedPendulum-v5", max_episode_steps=3, steps=8)
    words = [sys.executable, "-m", "reverie", "eval", "run", "--episodes", "1", "--video", "out.mp4"]
    result = subprocess.run(words, cwd=tmp_path, env=without_graphics(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    frames = frames_of(tmp_path / "out.mp4")
    assert len(frames) == 4
    assert frames[0].std() > 5

"""The example game, in the real engine."""

import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

import reverie as rv
from benchmarks import godot
from reverie.nets.random_policy import RandomPolicy
from tests.experiment.helpers import rows


@pytest.fixture
def port():
    if shutil.which(godot.ENGINE) is None:
        pytest.skip(f"needs: apt-get install {godot.ENGINE}")
    return godot.reserve_port()


@pytest.mark.long
def test_ppo_learns_it_although_the_engine_is_killed_on_the_way(port, tmp_path):
    with godot.engine(port) as first, ExitStack() as later:
        replacements = []

        def replace_engine(event):
            if event.status.steps >= 1000 and not replacements:
                first.kill()
                replacements.append(later.enter_context(godot.engine(port)))

        with pytest.warns(rv.ReverieWarning, match="it disconnected"):
            run = rv.train(
                "ppo",
                f"bridge/{port}",
                steps=6000,
                log_info=["success"],
                out=tmp_path,
                callbacks=[replace_engine],
            )
        assert replacements[0].wait(30) == 0
    successes = [row["info/success"] for row in rows(tmp_path) if "info/success" in row]
    assert sum(successes[:5]) / 5 < 0.5
    with godot.engine(port):
        score = rv.evaluate(run, episodes=40)
    assert sum(score.info["success"]) >= 30


def test_levels_take_unequal_times_and_the_game_reconnects(port):
    def first_steps():
        env = rv.make_env(f"bridge/{port}", parameters={"rocks": 8})
        collector = rv.Collector(env, RandomPolicy(env.spec))
        collector.reset(0)
        starts = {}
        for tick in range(10_000):
            for slot in collector.tick().first.nonzero().flatten().tolist():
                starts.setdefault(slot, tick)
            if len(starts) == 8:
                break
        return env, starts

    with godot.engine(port) as game:
        env, starts = first_steps()
        assert len(set(starts.values())) > 1
        # As when the learner is killed: the socket closes with no farewell.
        env.server.links.pop().socket.close()
        env.close()
        env, starts = first_steps()
        env.close()
        assert len(starts) == 8
        assert game.wait(30) == 0


def test_the_client_keeps_a_careless_games_episodes_apart(port, tmp_path):
    project = shutil.copytree(godot.PROJECT, tmp_path / "game")
    shutil.copy(Path(__file__).with_name("careless_game.gd"), project / "example" / "main.gd")
    (project / "example" / "main.tscn").write_text(
        '[gd_scene format=2]\n[ext_resource path="res://example/main.gd" type="Script" id=1]\n'
        '[node name="Main" type="Node"]\nscript = ExtResource( 1 )\n'
    )
    with godot.engine(port, project), closing(rv.make_env(f"bridge/{port}", patience=60)) as env:
        replay = rv.Replay(env.spec, capacity=100)
        collector = rv.Collector(env, RandomPolicy(env.spec), replay)
        while collector.status.steps < 4:
            collector.tick()
    batch = replay.everything()
    stored = torch.column_stack([batch.obs[:, :2], batch.reward, batch.next_obs[:, :2]]).tolist()
    assert stored == [[1, 0, 1, 1, 1], [1, 1, 11, 1, 2], [2, 0, 1, 2, 1], [2, 1, 11, 2, 2]]
    assert batch.obs[0, 2].item() == pytest.approx(3.4e-7, rel=1e-6)

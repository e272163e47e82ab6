"""The example game, in the real engine."""

import re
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
        pytest.skip("needs: apt-get install godot3-server, or a Godot 4 that GODOT names")
    return godot.reserve_port()


def game_of(script, folder):
    """The example's project, with this script for its whole scene. It is written for Godot 4."""
    project = shutil.copytree(godot.example(), folder / "game")
    text = Path(__file__).with_name(script).read_text()
    scene = '[gd_scene format=3]\n[ext_resource path="res://example/main.gd" type="Script" id="1"]\n'
    scene += '[node name="Main" type="Node"]\nscript = ExtResource("1")\n'
    if godot.is_godot_3():
        text = re.sub(
            r"(\w+)\.connect\((\w+)\)", r'connect("\1", self, "\2")', text.replace("addons/reverie/", "")
        )
        scene = scene.replace("format=3", "format=2").replace('"1"', "1")
    (project / "example" / "main.gd").write_text(text)
    (project / "example" / "main.tscn").write_text(scene)
    return project


def test_a_league_trains_in_the_engine_and_then_beats_a_function_from_both_seats(port, tmp_path):
    project = game_of("duel.gd", tmp_path)
    options = {
        "steps": 2500,
        "rollout_steps": 128,
        "batch_size": 64,
        "hidden": [16],
        "lr": 0.01,
        "eval_episodes": 0,
    }
    with godot.engine(port, project):
        run = rv.train("ppo", f"bridge/{port}", opponent="league", out=tmp_path / "run", **options)
    assert run.policy.spec.num_envs == 4
    seats = []

    def never_strikes(obs):
        seats.append(int(obs[1]))
        return 2

    with godot.engine(port, project):
        score = rv.evaluate(run, opponent=never_strikes, episodes=40)
    assert (score.wins, score.draws, score.losses) == (40, 0, 0)
    assert 0.4 < sum(seats) / len(seats) < 0.6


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
    project = game_of("careless_game.gd", tmp_path)
    with godot.engine(port, project), closing(rv.make_env(f"bridge/{port}", patience=60)) as env:
        replay = rv.Replay(env.spec, capacity=100)
        collector = rv.Collector(env, RandomPolicy(env.spec), replay)
        while collector.status.steps < 4:
            collector.tick()
    batch = replay.everything()
    stored = torch.column_stack([batch.obs[:, :2], batch.reward, batch.next_obs[:, :2]]).tolist()
    assert stored == [[1, 0, 1, 1, 1], [1, 1, 11, 1, 2], [2, 0, 1, 2, 1], [2, 1, 11, 2, 2]]
    assert batch.obs[0, 2].item() == pytest.approx(3.4e-7, rel=1e-6)

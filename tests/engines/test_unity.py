"""The relay, with the real mlagents_envs, against a stand-in for Unity."""

import json
import shlex
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

import reverie as rv
from benchmarks.godot import reserve_port
from reverie.nets.random_policy import RandomPolicy
from tests.experiment.helpers import train

BIN = Path(__file__).parents[2] / ".venv-unity" / "bin"
STAND_IN = Path(__file__).with_name("unity_stand_in.py")
SEEKER = "Seeker?team=0"
pytestmark = pytest.mark.filterwarnings("ignore:No policy drives the behaviour Prop")


@pytest.fixture
def start():
    if not (BIN / "reverie-unity").exists():
        pytest.skip("needs: make unity")
    started = []

    def start(program, *words):
        started.append(subprocess.Popen([BIN / program, *map(str, words)], stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


def logged(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_the_editors_steps_arrive_as_whole_episodes(start, tmp_path):
    port, unity_port = reserve_port(), reserve_port()
    relay = start("reverie-unity", port, "--unity-port", unity_port, "--survey", 20)
    editor = start("python", STAND_IN, tmp_path / "log", "--mlagents-port", unity_port)
    options = {"behaviour": SEEKER, "parameters": {"rocks": 3}, "time_scale": 7, "patience": 60}
    with closing(rv.make_env(f"bridge/{port}", **options)) as env:
        listening = [each.laddr for each in psutil.Process(relay.pid).net_connections() if not each.raddr]
        assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
        assert env.spec.num_envs == 2
        replay = rv.Replay(env.spec, capacity=1000)
        collector = rv.Collector(env, RandomPolicy(env.spec), replay)
        while collector.status.episodes < 10:
            collector.tick()
    assert (relay.wait(60), editor.wait(60)) == (0, 0)

    batch = replay.everything()
    count, terminates = batch.next_obs["0_vector"].unbind(1)
    assert torch.equal(count, batch.obs["0_vector"][:, 0] + 1)
    assert torch.equal(batch.cont[:, 0] == 0, (count == 3) & (terminates == 1))
    assert batch.next_obs["1"][:, 0, 0].tolist() == [[each, 100, 255] for each in count.tolist()]
    assert torch.equal(batch.obs["1"], batch.obs["2"])
    assert {(each.total, each.length) for each in collector.episodes.finished} == {(4.5, 3)}
    entries = logged(tmp_path / "log")
    entries = entries[entries.index({"time_scale": 7}) :]
    assert {"rocks": 3} in entries and {"reverie_eval": 0} in entries
    actions = [entry for entry in entries if "count" in entry]
    assert all(entry["discrete"][0] == entry["count"] for entry in actions)
    assert {entry["continuous"][0] for entry in actions} >= set(batch.action["continuous"][:, 0].tolist())


@pytest.mark.long
def test_a_build_is_started_trained_on_evaluated_and_ended(start, tmp_path):
    build = tmp_path / "game.x86_64"
    command = shlex.join(map(str, [BIN / "python", STAND_IN, tmp_path / "log"]))
    build.write_text(f'#!/bin/sh\necho $$ > "$0.pid"\nexec {command} "$@"\n')
    build.chmod(0o755)
    port = reserve_port()

    def relay():
        return start("reverie-unity", port, build, "--unity-port", reserve_port(), "--survey", 20)

    started = relay()
    run = train(
        tmp_path / "run",
        "ppo",
        f"bridge/{port}",
        num_envs=2,
        env_kwargs={"behaviour": SEEKER, "patience": 60},
    )
    assert (run.summary["eval_return"], started.wait(60)) == (4.5, 0)
    assert not psutil.pid_exists(int(build.with_name("game.x86_64.pid").read_text()))
    assert {"reverie_eval": 1} not in logged(tmp_path / "log")
    relay()
    assert rv.evaluate(run, episodes=4).returns == [4.5] * 4
    assert {"reverie_eval": 1} in logged(tmp_path / "log")


def test_a_missing_build_is_one_message(start, tmp_path):
    relay = start("reverie-unity", reserve_port(), tmp_path / "nothing", "--unity-port", reserve_port())
    assert "Couldn't launch" in relay.stderr.read().splitlines()[-1]
    assert relay.wait(60) == 2

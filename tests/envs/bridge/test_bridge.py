import itertools
import os
import select
import struct
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete

import reverie as rv
from reverie.envs.bridge import env as bridge
from reverie.envs.bridge import server
from tests.envs.bridge.clients import WALKER, Client, agent, framed, hello, open_bridge, reserve_port, step
from tests.envs.toy_envs import Announcer, Counter
from tests.experiment.helpers import contents, settings, summary, train


@pytest.fixture(autouse=True)
def short_idle_ticks(monkeypatch):
    monkeypatch.setattr(bridge, "IDLE_TICK_SECONDS", 0.02)


class Table:
    """A bridge with a collector that answers each observation with ten more."""

    def __init__(self, greeting=None, **options):
        self.env, self.client, self.port = open_bridge(greeting, **options)
        self.replay = rv.Replay(self.env.spec, capacity=1000)
        self.collector = rv.Collector(self.env, Announcer(), self.replay)
        assert not self.collector.reset(0).ready.any()
        self.reset = self.client.receive()

    def play(self, message, client=None):
        """Returns the reply, and keeps the steps that had a slot ready."""
        client = client or self.client
        client.send(message)
        return self.reply_to(client)

    def reply_to(self, client):
        self.steps = []
        while not select.select([client.socket], [], [], 0)[0]:
            if (shown := self.collector.tick()).ready.any():
                self.steps.append(shown)
        return client.receive()

    def transitions(self):
        batch = self.replay.everything()
        return sorted(
            torch.column_stack([batch.obs, batch.action, batch.reward, batch.next_obs, batch.cont]).tolist()
        )

    def close(self):
        self.env.close()


def answers(reply):
    return {each["id"]: each["discrete"][0] for each in reply["actions"]}


def test_agents_are_tracked_by_id_and_endings_come_first():
    with closing(Table(hello(walker=WALKER | {"agents": 12}))) as table:
        assert answers(table.play(step(agent("a", 1), agent("b", 2), agent("c", 3)))) == {
            "a": 11,
            "b": 12,
            "c": 13,
        }
        endings = [agent("b", 5, end="truncated", reward=2), agent("a", 4, end="terminated", reward=1)]
        reply = table.play(step(*endings))
        assert (reply["actions"], [each["id"] for each in reply["resets"]]) == ([], ["b", "a"])
        crowd = [agent(name, 20 + index, reward=9) for index, name in enumerate("cdefghijklmn")]
        reply = table.play(step(*crowd, agent("c", 6, end="truncated", reward=3)))
        assert answers(reply) == {name: 30 + index for index, name in enumerate("cdefghijklmn")}
        assert [(int(each.last.sum()), int(each.first.sum())) for each in table.steps] == [(1, 0), (0, 12)]
        assert table.transitions() == [[1, 11, 1, 4, 0], [2, 12, 2, 5, 1], [3, 13, 3, 6, 1]]
    assert table.client.receive() == {"type": "close"}


def test_agents_pause_and_leave_and_so_may_the_engine():
    with closing(Table()) as table:
        table.client.send({"type": "wait"})
        assert table.play(step())["actions"] == []
        table.play(step(agent("a", 1), agent("b", 2)))
        assert answers(table.play(step(agent("b", 3, reward=1)))) == {"b": 13}
        table.play(step(agent("c", 7), agent("ghost", 9, end="terminated"), left=["b"]))
        table.play(step(agent("c", 8, reward=2, end="terminated"), agent("a", 4, reward=5, end="terminated")))
        assert table.transitions() == [[1, 11, 5, 4, 0], [2, 12, 1, 3, 1], [7, 17, 2, 8, 0]]
        assert sorted(each.total for each in table.collector.episodes.finished) == [2, 5]


def test_a_reset_drops_the_step_in_flight_and_carries_the_schedules():
    with closing(Table(parameters={"rocks": "linear:0:10:4steps", "wind": 2}, time_scale=5)) as table:
        table.env.follow(table.collector.status)
        first = table.reset
        assert (first["mode"], first["time_scale"], first["parameters"]) == (
            "train",
            5,
            {"rocks": 0, "wind": 2},
        )
        table.play(step(agent("a")))
        (later,) = table.play(step(agent("a", end="terminated")))["resets"]
        assert later["parameters"] == {"rocks": 2.5, "wind": 2}
        assert later["seed"] != first["seed"]
        table.collector.reset(0)
        again = table.play(step(agent("a", 5)))
        assert (again["type"], again["seed"], table.steps) == ("reset", first["seed"], [])


def test_images_mixed_actions_and_masks():
    observations = {"camera": {"shape": [8, 8, 3], "dtype": "uint8"}, "joints": {"shape": [2]}}
    robot = {"agents": 1, "observations": observations, "continuous": 2, "discrete": [2, 3]}
    env, client, _ = open_bridge(hello(robot=robot), log_info=["speed"])
    with closing(env):
        assert env.spec.action_space == Dict(continuous=Box(-1, 1, (2,)), discrete=MultiDiscrete([2, 3]))
        learner = rv.make_agent("ppo", env.spec, hidden=[4])
        collector = rv.Collector(env, learner)
        collector.reset(0)
        client.receive()
        seen = {"camera": list(range(192)), "joints": [0.5, 2]}
        report = agent("a", behaviour="robot", observation=seen, mask=[0, 1, 0, 0, 1], info={"speed": 3})
        for _ in range(10):
            client.send(step(report))
            while not (shown := collector.tick()).ready:
                pass
            collector.tick()
            (action,) = client.receive()["actions"]
            assert (action["discrete"], len(action["continuous"])) == ([1, 2], 2)
        assert shown.obs["camera"].dtype == torch.uint8
        assert (shown.obs["camera"][0, 1, 2].tolist(), shown.info["speed"].item()) == ([30, 31, 32], 3)


def test_a_saved_policy_drives_another_behaviour(tmp_path):
    run = train(tmp_path, "dqn", Counter, frame_stack=2)
    greeting = hello(walker=WALKER, rival=WALKER, bird=WALKER)
    with pytest.warns(rv.ReverieWarning, match="No policy drives the behaviour bird"):
        table = Table(greeting, behaviour="walker", policies={"rival": tmp_path})
    player = run.policy.player()
    with closing(table):
        for place in (2, 0, 1):
            reply = table.play(step(agent("w", 1), agent("r", place, "rival"), agent("b", 0, "bird")))
            assert answers(reply) == {"w": 11, "r": player.predict([place])}
        assert len(table.transitions()) == 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (framed(b"{nonsense"), "not JSON"),
        (struct.pack("<I", 2**26 + 1), "67,108,865 bytes"),
        (framed(step(agent("x", float("nan")))), "NaN"),
        (framed(step(agent("x", rewrd=1))), "the field 'rewrd'"),
        (framed(step(agent("x", mask=[0] * 100))), "allows no choice"),
        (framed(step(agent("x"), agent("y"), agent("z"))), "declared at most 2"),
        (framed(step())[:6], "no whole message for 1 s"),
    ],
    ids=["json", "size", "nan", "field", "mask", "crowd", "stall"],
)
def test_a_bad_engine_is_told_and_dropped_while_another_goes_on(data, cause, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(server, "time", clock)
    with closing(Table(num_envs=4, timeout=1)) as table:
        table.play(step(agent("a", 1)))
        bad = Client(table.port, hello())
        assert table.reply_to(bad)["type"] == "reset"
        table.play(step(agent("x", 50)), bad)
        bad.socket.sendall(data)
        with pytest.warns(rv.ReverieWarning, match=f"Dropped the engine.*{cause}"):
            while not select.select([bad.socket], [], [], 0)[0]:
                table.client.send({"type": "wait"})
                table.collector.tick()
                clock.now += 0.125
        assert cause in bad.receive()["message"]
        table.play(step(agent("a", 2, reward=1)))
        assert table.transitions() == [[1, 11, 1, 2, 1]]


@pytest.mark.parametrize(
    ("greeting", "cause"),
    [
        (hello() | {"token": "guess"}, "token is not"),
        (hello() | {"protocol": 2}, "protocol 2"),
        (hello(walker=WALKER | {"agents": 5000}), "1 to 4,096"),
        (hello(walker=WALKER | {"agents": 3}), "2 of the 4 slots are free"),
        (hello(walker=WALKER | {"discrete": [3]}), "other observations or actions"),
        (hello(runner=WALKER), "Unknown behaviour 'walker'"),
    ],
)
def test_a_later_engine_that_does_not_fit_is_turned_away(greeting, cause, monkeypatch):
    monkeypatch.setenv("REVERIE_BRIDGE_TOKEN", "secret")
    with closing(Table(hello() | {"token": "secret"}, num_envs=4)) as table:
        with pytest.warns(rv.ReverieWarning, match=cause):
            assert cause in table.reply_to(Client(table.port, {"token": "secret"} | greeting))["message"]
        assert answers(table.play(step(agent("a", 1)))) == {"a": 11}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bridge/http", {}, "named by its port"),
        ("bridge/70000", {}, "named by its port"),
        ("bridge/{}", {"host": "0.0.0.0"}, "needs a token"),
        ("bridge/{}", {"num_envs": 5000}, "at most 4,096 slots"),
        ("bridge/{}", {"parameters": {"rocks": "many"}}, "parameters.rocks"),
        ("bridge/{}", {"policies": {"rival": "no/such/run"}}, "no run folder"),
        ("bridge/{}", {"workers": 2}, "already a batch"),
        ("bridge/{}", {"patience": 0.05}, "No engine was connected"),
    ],
)
def test_bad_options_are_refused_by_name(name, options, message, monkeypatch):
    monkeypatch.delenv("REVERIE_BRIDGE_TOKEN", raising=False)
    with pytest.raises(rv.ReverieError, match=message):
        rv.make_env(name.format(reserve_port()), **options)


def test_the_behaviour_must_be_named_among_several_and_a_port_serves_one_run():
    with pytest.raises(rv.ReverieError, match=r"behaviours walker, rival.*behaviour NAME"):
        open_bridge(hello(walker=WALKER, rival=WALKER))
    env, _, port = open_bridge()
    with closing(env), pytest.raises(rv.ReverieError, match=f"cannot listen on port {port}"):
        rv.make_env(f"bridge/{port}")


@pytest.fixture
def start_engine():
    started = []

    def start(port):
        command = [sys.executable, "-m", "examples.own_engine", str(port)]
        started.append(subprocess.Popen(command, cwd=Path(__file__).parents[3], env=os.environ))
        return started[-1]

    yield start
    for engine in started:
        engine.kill()
        engine.wait()


def test_a_run_outlives_its_engines_and_learns(start_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("REVERIE_BRIDGE_TOKEN", "not-for-the-disk")
    port = reserve_port()
    engines = [start_engine(port)]

    def kill_engines(event):
        if event.status.steps >= 300 * len(engines):
            engines[-1].kill()
            if len(engines) == 1:
                engines.append(start_engine(port))
            else:
                hurried.setattr(bridge, "time", SimpleNamespace(monotonic=itertools.count(step=100).__next__))

    level = {"parameters": {"width": "linear:0.5:1"}, "patience": 300}
    with (
        monkeypatch.context() as hurried,
        pytest.warns(rv.ReverieWarning, match="it disconnected"),
        pytest.raises(rv.ReverieError, match="No engine was connected"),
    ):
        rv.train(
            "sac",
            f"bridge/{port}",
            steps=1500,
            hidden=[32],
            env_kwargs=level,
            out=tmp_path,
            callbacks=[kill_engines],
        )
    reached = summary(tmp_path)["steps"]
    assert reached >= 600

    with pytest.raises(rv.ReverieError, match="cannot be changed on resume"):
        rv.resume(tmp_path, env_kwargs={"behaviour": "boat"})
    port = reserve_port()
    engine = start_engine(port)
    with pytest.warns(rv.ReverieWarning, match="Abandoned the unfinished episodes"):
        run = rv.resume(tmp_path, env=f"bridge/{port}", env_kwargs={"patience": 60})
    assert engine.wait(30) == 0
    assert (run.summary["resumed_from"], run.summary["eval_source"]) == (reached, "last 20 training episodes")
    assert settings(tmp_path)["env_kwargs"]["parameters"] == {"width": "linear:0.5:1:100%"}
    assert settings(tmp_path)["env_kwargs"]["patience"] == 60
    assert not any(b"not-for-the-disk" in data for data in contents(tmp_path).values())
    start_engine(port)
    # Doing nothing scores -2.5.
    assert rv.evaluate(tmp_path, episodes=20).mean > -1

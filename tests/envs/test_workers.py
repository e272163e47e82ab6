"""Real worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from functools import partial
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import psutil
import pytest
import torch

import reverie as rv
from reverie.core import tree
from reverie.envs.workers import host, pool
from reverie.nets.random_policy import RandomPolicy
from tests.agents.tasks import BitFlip
from tests.envs.marks import eager_and_compiled
from tests.envs.toy_envs import Announcer, Counter
from tests.envs.unruly import Days
from tests.experiment.helpers import assert_same_run, checkpoints, rows, stop_at, summary, train


@pytest.fixture(scope="module", autouse=True)
def quick_workers():
    """Each spawned worker imports PyTorch, and a fork server does so once. Scripts still spawn."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["reverie.public", __name__])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "SPAWN", context)
        patch.setattr(pool, "CLOSING_SECONDS", 120)
        patch.setattr("reverie.envs.workers.env.PATIENCE_SECONDS", 120)
        yield
    forkserver._forkserver._stop()


class Troubled(Counter):
    """Counts to 3. A file in `folder` makes the next step die, hang, stop or raise. It has a child."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self.program = subprocess.Popen(["sleep", "600"])
        for pid in (os.getpid(), self.program.pid):
            (self.folder / f"{pid}.pid").touch()

    def step(self, action):
        for order in self.folder.glob("*.order"):
            order.unlink()
            if order.stem == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if order.stem == "stop":
                os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
            if order.stem in ("hang", "stop"):
                (self.folder / f"{os.getpid()}.hanging").touch()
                time.sleep(600)
            raise KeyError("a bug")
        return super().step(action)

    def close(self):
        (self.folder / "closed").touch()


class Gated(Counter):
    """The first copy that is built cannot finish a reset until the file `open` exists."""

    def __init__(self, folder):
        super().__init__()
        self.gate = folder / "open"
        try:
            (folder / "chosen").touch(exist_ok=False)
        except FileExistsError:
            self.gate = folder

    def reset(self, **options):
        while not self.gate.exists():
            time.sleep(0.01)
        return super().reset(**options)


def survivors(folder):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(file.stem) for file in folder.glob("*.pid")]
    assert pids
    deadline = time.monotonic() + 60
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_alive, pids))


def assert_whole_counts(replay):
    batch = replay.everything()
    assert torch.equal(batch.next_obs, batch.obs + 1)
    assert torch.equal(batch.action, batch.obs[:, 0].long() + 10)
    assert torch.equal(batch.cont == 0, batch.next_obs == 3)


def test_waiting_for_all_gives_the_steps_of_one_process():
    gymnasium.register("OnlyHere-v0", lambda: gymnasium.make("Taxi-v4"), max_episode_steps=7)

    def play(workers):
        with closing(rv.make_env("OnlyHere-v0", num_envs=5, workers=workers, log_info=["prob"])) as env:
            steps = [env.reset(3)]
            steps += [env.step(torch.arange(tick, tick + 5) % 6) for tick in range(20)]
            return [*steps, env.reset(4)], env.spec, env.state_dict()

    try:
        (steps, *rest), (expected, *expected_rest) = play(2), play(0)
    finally:
        del gymnasium.registry["OnlyHere-v0"]
    torch.testing.assert_close(
        vars(tree.concatenate(*steps)), vars(tree.concatenate(*expected)), rtol=0, atol=0
    )
    assert "action_mask" in steps[0].info
    assert rest == expected_rest


@eager_and_compiled
def test_a_run_moves_between_workers_and_one_process_exactly(capture, tmp_path):
    options = {"capture": capture, "num_envs": 2, "storage": "her", "eval_episodes": 0}
    train(tmp_path / "whole", "dqn", BitFlip, **options)
    train(tmp_path / "cut", "dqn", BitFlip, **options, workers=1, callbacks=[stop_at(45)])
    rv.resume(tmp_path / "cut", workers=0, callbacks=[stop_at(85)])
    rv.resume(tmp_path / "cut", workers=1)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_slow_reset_costs_the_other_slots_nothing(tmp_path):
    with closing(rv.make_env(lambda: Gated(tmp_path), num_envs=2, workers=2, wait="any")) as env:
        replay = rv.Replay(env.spec, capacity=10_000)
        collector = rv.Collector(env, Announcer(), replay)
        for _ in range(41):
            assert collector.tick().ready.sum() == 1
        assert sorted(replay.transitions.tolist()) == [0, 30]
        (tmp_path / "open").touch()
        while replay.transitions.min() < 30:
            collector.tick()
    assert_whole_counts(replay)
    assert {(each.total, each.length) for each in collector.episodes.finished} == {(3, 3)}


@pytest.mark.parametrize(
    ("wait", "trouble", "cause"), [("all", "hang", "no answer"), ("any", "die", "signal 9")]
)
def test_a_lost_worker_is_replaced_up_to_the_limit(wait, trouble, cause, tmp_path, monkeypatch):
    def monotonic():
        """Each hang costs an hour at once."""
        return time.monotonic() + 3600 * len(list(tmp_path.glob("*.hanging")))

    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=monotonic))
    options = {"workers": 1, "num_envs": 2, "wait": wait, "worker_restarts": 1}
    with closing(rv.make_env(Troubled, folder=tmp_path, **options)) as env:
        replay = rv.Replay(env.spec, capacity=100)
        collector = rv.Collector(env, Announcer(), replay)
        while collector.status.steps < 8:
            collector.tick()
        (tmp_path / f"{trouble}.order").touch()
        with pytest.warns(rv.ReverieWarning, match=f"Worker 0 .*{cause}.*restart 1 of 1"):
            while collector.status.episodes < 4:
                collector.tick()
        assert replay.transitions.tolist() == [3 + 1 + 3] * 2
        assert_whole_counts(replay)
        assert [each.length for each in collector.episodes.finished] == [3] * 4
        # The abandoned episode's seed is not played again.
        assert [log["number"] for log in env.state_dict()["logs"]] == [2, 2]
        (tmp_path / f"{trouble}.order").touch()
        with pytest.raises(rv.ReverieError, match=f"{cause}.*used up its worker_restarts"):
            for _ in range(5):
                collector.tick()
    assert survivors(tmp_path) == []


def test_a_replaced_worker_goes_on_from_the_last_save():
    class Crashing(Days):
        def step(self, action):
            return os._exit(1) if action else super().step(action)

    env = rv.make_env(Crashing, workers=1, log_info=["day"])
    try:
        env.reset(0)
        for _ in range(47):
            env.step(torch.zeros(1, dtype=torch.int64))
        env.state_dict()
        with pytest.warns(rv.ReverieWarning, match="starts again"):
            env.step(torch.ones(1, dtype=torch.int64))
        assert env.step(torch.zeros(1, dtype=torch.int64)).info["day"] == 5
    finally:
        env.close()


def test_workers_give_the_same_games_of_two_players():
    def play(**options):
        torch.manual_seed(0)
        with closing(rv.make_env("pettingzoo/classic/tictactoe-v3", num_envs=6, **options)) as env:
            torch.manual_seed(0)
            collector = rv.Collector(env, RandomPolicy(env.spec))
            return [collector.tick().obs["observation"].tolist() for _ in range(30)]

    assert play(workers=2) == play()


def test_a_workers_error_reaches_the_user_and_the_run_is_saved(tmp_path):
    def order_trouble(event):
        if event.status.steps >= 60:
            (tmp_path / "raise.order").touch()

    env = partial(Troubled, tmp_path)
    with pytest.raises(rv.ReverieError, match=r"too often.*KeyError: 'a bug'.*test_workers.py"):
        train(tmp_path / "run", "dqn", env, workers=1, eval_episodes=0, callbacks=[order_trouble])
    assert survivors(tmp_path) == []
    assert (tmp_path / "closed").exists()
    assert summary(tmp_path / "run")["status"] == "failed"
    before, stopped_at = rows(tmp_path / "run"), summary(tmp_path / "run")["steps"]
    assert stopped_at >= 60
    with pytest.warns(rv.ReverieWarning, match="an error had cut them off"):
        run = rv.resume(tmp_path / "run", env=Counter, workers=0)
    assert (run.summary["resumed_from"], run.summary["steps"]) == (stopped_at, 120)
    assert rows(tmp_path / "run")[: len(before)] == before


def test_sigterm_saves_the_run_while_a_worker_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "STOPPING_SECONDS", 0.2)
    monkeypatch.setattr(pool, "CLOSING_SECONDS", 0.2)
    (tmp_path / "stop.order").touch()
    with pytest.raises(SystemExit, match=f"^{128 + signal.SIGTERM}$"):
        train(tmp_path / "run", "dqn", partial(Troubled, tmp_path), workers=1, eval_episodes=0)
    assert summary(tmp_path / "run")["status"] == "interrupted"
    assert checkpoints(tmp_path / "run")
    assert survivors(tmp_path) == []


def test_closing_ends_a_hung_worker_with_a_result_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "CLOSING_SECONDS", 0.2)
    monkeypatch.setattr("reverie.envs.workers.env.PATIENCE_SECONDS", 0.2)
    env = rv.make_env(Troubled, folder=tmp_path, workers=1, wait="any")
    block = Path("/dev/shm") / env._shards[0].block
    step = env.reset(0)
    while not step.ready:
        step = env.step(torch.tensor([0]))
    (tmp_path / "hang.order").touch()
    assert not env.step(torch.tensor([0])).ready
    assert block.exists()
    env.close()
    env.close()
    assert survivors(tmp_path) == []
    assert not block.exists()
    with pytest.raises(rv.ReverieError, match="closed"):
        env.step(torch.tensor([0]))


def step_until_killed(folder):
    """A learner whose worker is forked, and so takes on the shorter wait."""
    pool.SPAWN = multiprocessing.get_context("fork")
    host.CLOSING_SECONDS = 0
    env = rv.make_env(Troubled, folder=folder, workers=1)
    env.reset(0)
    (folder / "hang.order").touch()
    env.step(torch.tensor([0]))


def test_workers_do_not_outlive_a_learner_that_is_killed(tmp_path):
    learner = pool.SPAWN.Process(target=step_until_killed, args=(tmp_path,))
    learner.start()
    while not any(tmp_path.glob("*.hanging")):
        assert learner.is_alive()
        time.sleep(0.05)
    learner.kill()
    learner.join()
    assert survivors(tmp_path) == []


def script(folder, body):
    file = folder / "script.py"
    file.write_text(f"import reverie as rv\nfrom tests.envs.test_workers import *\n{textwrap.dedent(body)}")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.Popen(
        [sys.executable, file, folder], env=environment, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.long
def test_spawned_workers_do_not_outlive_a_script_that_is_killed(tmp_path):
    learner = script(
        tmp_path,
        """
        if __name__ == "__main__":
            env = rv.make_env(lambda: Troubled(sys.argv[1]), workers=1)
            env.reset(0)
            Path(sys.argv[1], "hang.order").touch()
            env.step(torch.tensor([0]))
        """,
    )
    while not any(tmp_path.glob("*.hanging")):
        assert learner.poll() is None, learner.stderr.read()
        time.sleep(0.05)
    learner.kill()
    learner.communicate()
    assert survivors(tmp_path) == []


@pytest.mark.long
def test_a_script_that_forgets_to_close_still_ends(tmp_path):
    body = "if __name__ == '__main__':\n    env = rv.make_env(Troubled, folder=sys.argv[1], workers=1)"
    learner = script(tmp_path, body)
    assert (learner.communicate(timeout=120)[1], learner.returncode) == ("", 0)
    assert survivors(tmp_path) == []


def test_a_worker_that_dies_as_it_starts_is_not_replaced():
    with pytest.raises(rv.ReverieError, match=r"exited with status 3 while it started.*__main__"):
        rv.make_env(lambda: os._exit(3), workers=1)


@pytest.mark.long
def test_a_script_without_a_main_guard_is_told(tmp_path):
    errors = script(tmp_path, "rv.make_env(Counter, workers=1)").communicate(timeout=120)[1]
    assert 'under `if __name__ == "__main__":`' in errors.splitlines()[-1]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Counter, {"wait": "any"}, "needs workers"),
        (Counter, {"workers": 3, "num_envs": 2}, "workers is 3, but num_envs is only 2"),
        (Counter, {"workers": 1, "live": True}, "a live env or an instance has none"),
        (Counter(), {"workers": 1}, "a live env or an instance has none"),
        ("atari/pong", {"workers": 1}, "already a batch"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {"workers": 1}, "already a batch"),
        (Counter, {"workers": 1, "length": (each for each in ())}, "cannot be sent to a worker"),
    ],
)
def test_what_cannot_work_is_refused_by_name(env, options, message):
    with pytest.raises(rv.ReverieError, match=message):
        rv.make_env(env, **options)

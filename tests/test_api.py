import json
import random
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import reverie as rv
from reverie.core.devices import using_threads
from tests.experiment import helpers
from tests.experiment.helpers import train
from tests.experiment.own_parts import Walk
from tests.quick import train_briefly

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), checkpoint_every=30)


def test_every_public_name_resolves():
    assert all(getattr(rv, name) is not None for name in rv.__all__)
    assert set(rv.__all__) <= set(dir(rv))
    assert not hasattr(rv, "trian")


def test_a_run_folder_holds_what_is_promised(run):
    names = {file.name for file in run.path.iterdir()}
    assert names >= {"config.toml", "metrics.csv", "train.log", "policy.safetensors", "best.safetensors"}
    assert any(name.startswith("events.out.tfevents") for name in names)
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert helpers.checkpoint_steps(run.path) == [90, 120]
    assert run.summary == helpers.summary(run.path)
    assert (run.summary["status"], run.summary["steps"], run.summary["resumed_from"]) == (
        "finished",
        120,
        None,
    )
    assert run.summary["seconds"] > 0
    assert run.summary["eval_return"] >= 8
    assert run.summary["versions"]["torch"] == torch.__version__
    assert run.summary["version"] == helpers.settings(run.path)["version"] == 1


def test_without_out_each_run_gets_a_folder_and_notes_the_users_commit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git = ["git", "-c", "user.name=User", "-c", "user.email=user@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    first, second = (train_briefly(None, env="gym/CartPole-v1") for _ in range(2))
    assert sorted(Path("runs").absolute().iterdir()) == sorted([first.path, second.path])
    assert (
        first.summary["git_commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    )


def test_the_seed_decides_the_weights(tmp_path, run):
    torch.manual_seed(99)
    helpers.assert_same_run(run.path, train(tmp_path / "same").path)
    with pytest.raises(AssertionError, match="not equal"):
        helpers.assert_same_weights(run.path, train(tmp_path / "other", seed=1).path)


def global_state():
    return {
        "threads": torch.get_num_threads(),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "python": random.getstate(),
        "numpy": (np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "torch": torch.get_rng_state().tolist(),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "gradients": torch.is_grad_enabled(),
    }


@pytest.mark.parametrize("failing", [False, True])
def test_train_restores_what_it_changes(tmp_path, failing):
    threads = set()
    env = Walk(fault="reward", fault_at=50 if failing else 0)
    with using_threads(2):
        before = global_state()
        with pytest.raises(rv.ReverieError, match="nan in its reward") if failing else nullcontext():
            train(tmp_path, env=env, threads=1, callbacks=[lambda _: threads.add(torch.get_num_threads())])
        assert global_state() == before
    assert threads == {1}


def test_train_works_in_a_thread_and_under_no_grad(tmp_path, run):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.no_grad()(train), tmp_path).result()
    helpers.assert_same_run(run.path, tmp_path)


def test_evaluate_repeats_itself_from_every_kind_of_argument(run):
    returns = rv.evaluate(run.policy, "CartPole-v1", episodes=7, seed=1).returns
    assert len(returns) == 7
    for policy in (run, run.path, str(run.path), run.path / "policy.safetensors"):
        assert rv.evaluate(policy, episodes=7, seed=1).returns == returns
    assert rv.evaluate(run, episodes=7, seed=2).returns != returns


def test_evaluate_takes_the_task_as_it_was_trained_unless_told(tmp_path):
    run = train_briefly(tmp_path, env="Pendulum-v1", max_episode_steps=9, env_kwargs={"g": 3.0})
    score = rv.evaluate(tmp_path, episodes=2)
    assert score.lengths == [9, 9]
    assert rv.evaluate(run, episodes=2, env_kwargs={"g": 20.0}).returns != score.returns
    assert rv.evaluate(run, episodes=2, max_episode_steps=4).lengths == [4, 4]
    with pytest.warns(rv.ReverieWarning, match="cap of 3 steps"):
        assert rv.evaluate(run, episodes=2, max_steps=3).capped == 2


def test_evaluate_leaves_an_instance_open(tmp_path):
    env = Walk(reward=2.0)
    assert rv.evaluate(train_briefly(tmp_path, env=Walk), env, episodes=3).returns == [14] * 3
    assert "close" not in env.calls


def test_evaluate_refuses_what_does_not_fit(run):
    with pytest.raises(rv.ReverieError, match="observation"):
        rv.evaluate(run, gymnasium.make("Acrobot-v1"))
    with pytest.raises(rv.ReverieError, match="takes a policy"):
        rv.evaluate(3)


def test_a_run_is_loaded_as_its_path_is_and_resumed_by_that(run):
    assert rv.load(run).settings == rv.load(run.path).settings
    with pytest.raises(rv.ReverieError, match=r"run\.path"):
        rv.resume(run)


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_into_an_empty_environment_and_trains(tmp_path, source):
    def call(*words):
        return subprocess.run(words, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    call(sys.executable, "-m", "venv", "venv")
    programs = tmp_path / "venv/bin"
    call(programs / "pip", "install", "-c", ROOT / "constraints.txt", requirement)

    package = Path(call(programs / "python", "-c", "import reverie; print(reverie.__path__[0])").strip())
    assert package.is_relative_to(tmp_path)
    assert (package / "py.typed").is_file()
    call(programs / "reverie", "train", "ppo", "CartPole-v1", "--steps", "2000", "--out", "run")
    assert helpers.summary(tmp_path / "run")["status"] == "finished"
    assert helpers.settings(tmp_path / "run")["preset"] == "CartPole-v1"
    assert json.loads(call(programs / "reverie", "eval", "run", "--json"))["episodes"] == 20
    shipped = {page.name for page in (package / "copilot" / "pages").iterdir()}
    assert shipped == {page.name for page in (ROOT / "docs").iterdir()}
    assert "runs.md#resuming" in call(programs / "reverie", "ask", "how do I carry on after a crash?")


def test_training_imports_nothing_that_only_other_commands_need(tmp_path):
    script = f"""
import sys
import reverie as rv
rv.train("ppo", "CartPole-v1", out={str(tmp_path)!r}, quiet=True, **{helpers.tiny()!r})
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    others = {"bs4", "matplotlib", "optuna", "scipy", "httpx2", "tokenizers", "wordllama", "huggingface_hub"}
    others |= {f"reverie.{name}" for name in ("analysis", "copilot", "sweep", "doctor")}
    assert others.isdisjoint(loaded.split())

"""What each extra is for. `python -m tests.install.jobs EXTRA` does it in the working folder."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import reverie as rv
from reverie.cli.main import main
from tests.deploy.hub_stand_in import serving

BRIEF = {"steps": 32, "eval_episodes": 1, "eval_max_steps": 4, "num_envs": 1, "preset": "none", "quiet": True}
ROLLOUT = BRIEF | {"rollout_steps": 16, "batch_size": 8, "epochs": 1, "hidden": [8]}


def train(env="CartPole-v1", **options):
    run = rv.train("ppo", env, **ROLLOUT | {"capture": False} | options)
    assert run.summary["status"] == "finished"
    assert run.summary["updates"] > 0
    return run


def base():
    run = train(capture=None, out="native")
    assert run.summary["compiled"]
    assert rv.resume(run.path, steps=64).summary["steps"] == 64
    assert rv.load(run.path).predict(np.zeros(4)) in (0, 1)
    assert rv.export(run.path, "policy.pt2").path.is_file()
    train("gym/Pendulum-v1", workers=1)
    Path("scores.csv").write_text("agent,env,seed,score\na,x,0,1\na,x,1,2\na,x,2,4\n")
    assert main(["compare", "scores.csv", "--out", "report"]) == 0
    assert main(["ask", "how do I resume a run?", "--endpoint", "none"]) == 0
    assert main(["doctor", str(run.path)]) == 0


def atari_cuda():
    subprocess.run([sys.executable, "-m", "tests.envs.atari.without_gpu", "compile_ptx"], check=True)


def export():
    assert rv.export(train(), "policy.onnx").path.is_file()


def gp():
    options = {"warmup_steps": 16, "fit_every": 16, "horizon": 2, "capture": False}
    assert rv.train("mpc", "Pendulum-v1", model="gp", **BRIEF | options).summary["status"] == "finished"


def hub():
    run = train()
    with serving() as server:
        os.environ.update(HF_ENDPOINT=server.url, HF_TOKEN="secret", HF_HOME=str(Path("hf").absolute()))
        rv.push(run, "hf://owner/name", video=False)
        assert rv.load("hf://owner/name").settings["agent"] == "ppo"


def minari():
    run = train(record=True)
    assert rv.train("bc", "CartPole-v1", demos=run.path, capture=False, **BRIEF).summary["updates"] > 0


def mlflow():
    from mlflow import MlflowClient

    train(log_to="mlflow")
    client = MlflowClient()
    (logged,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert logged.data.metrics


def ray():
    assert rv.train("impala", "gym/CartPole-v1", actors=1, capture=False, **BRIEF).summary["steps"] >= 32


def sweep():
    options = ROLLOUT | {"capture": False, "fresh_seeds": 0, "jobs": 1}
    summary = rv.run_sweep("ppo", "Pendulum-v1", vary={"lr": "log:1e-4:1e-1"}, trials=4, **options)
    assert summary["best"]
    assert summary["importance"]


def video():
    rv.evaluate(train().path, episodes=1, max_steps=4, video="film.mp4")
    assert Path("film.mp4").stat().st_size


def wandb():
    train(log_to="wandb")
    assert list(Path().rglob("*.wandb"))


JOBS = {
    None: base,
    "atari": partial(train, "atari/pong"),
    "atari-cuda": atari_cuda,
    "box2d": partial(train, "LunarLander-v3"),
    "bullet": partial(train, "bullet/HopperBulletEnv-v0"),
    "dmc": partial(train, "dmc/walker-walk"),
    "export": export,
    "gp": gp,
    "highway": partial(train, "highway/parking"),
    "hub": hub,
    "minari": minari,
    "minigrid": partial(train, "minigrid/DoorKey-6x6"),
    "mlflow": mlflow,
    "mujoco": partial(train, "Hopper-v5"),
    "pettingzoo": partial(train, "pettingzoo/classic/tictactoe-v3", num_envs=2),
    "procgen": partial(train, "procgen/starpilot"),
    "ray": ray,
    "robosuite": partial(train, "robosuite/Lift"),
    "sweep": sweep,
    "video": video,
    "wandb": wandb,
}

if __name__ == "__main__":
    JOBS[sys.argv[1] if sys.argv[1:] else None]()

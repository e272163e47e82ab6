"""Whatever the agent, its records can be read, and every change that is offered is one that it takes."""

import csv
import shutil

import numpy as np
import pytest

import reverie as rv
from reverie.agents import AGENTS, OFFLINE
from reverie.core.watch import USERS_CODE
from reverie.doctor.examination import CHECKS, examine
from reverie.experiment.config_file import read_config, write_config
from reverie.experiment.folder import RunFolder
from reverie.experiment.recipe import choose_agent
from tests.doctor.runs import changes_in, follow, train
from tests.experiment.helpers import summary
from tests.quick import long_except

SHRUNK = {
    "hidden": [8],
    "batch_size": 8,
    "rollout_steps": 16,
    "warmup_steps": 16,
    "updates_per_step": 0.25,
    "fit_every": 16,
    "horizon": 2,
    "rollouts": 4,
    "model": {"hidden": [4], "fit_updates": 1},
}
CASES = {name: (name, {}) for name in AGENTS} | {
    "dyna-dqn": ("dyna", {"learner": "dqn"}),
    "dyna-ppo": ("dyna", {"learner": {"name": "ppo", "epochs": 5}, "iterations": 1}),
    "me-trpo": ("me-trpo", {"iterations": 1}),
    "fixed-temperature": ("sac", {"tune_temperature": False}),
    "single-q": ("dqn", {"network": "single-q", "layer_norm": False, "gamma": 1.0, "normalize_obs": False}),
}
DEMOS = {
    "observations": np.zeros((9, 3), np.float32),
    "actions": np.zeros((8, 1), np.float32),
    "rewards": np.zeros(8),
    "terminations": np.zeros(8, bool),
    "truncations": np.arange(8) == 7,
}
ILL = {
    "return": 50,
    "reward_min": -1,
    "reward_max": -1,
    "entropy": -9,
    "kl": 50,
    "q": 1e9,
    "value_loss": 1e18,
    "input_size": 1e5,
    "action_saturation": 1,
    "imagined_return": 100,
    "real_return": -1,
    "env_seconds": 9,
}


def short_run(out, agent, given):
    kind = choose_agent(agent).source
    has_choices = given.get("learner") == "dqn" or not kind.can_use(
        rv.make_env("Pendulum-v1").spec.action_space
    )
    options = {name: value for name, value in SHRUNK.items() if name in kind.Config.fields} | given
    if "iterations" in given:
        del options["updates_per_step"]
    if agent in OFFLINE:
        options["demos"] = DEMOS
    options |= {"steps": 128, "log_every": 16, "num_envs": 2, "max_episode_steps": 5, "eval_episodes": 0}
    train(out, agent, "gym/CartPole-v1" if has_choices else "gym/Pendulum-v1", **options)


def with_every_symptom(run, copy):
    """The same columns, with the numbers of a long and very ill run."""
    shutil.copytree(run, copy)
    with (run / "metrics.csv").open(newline="") as file:
        columns = next(csv.reader(file))
    cells = {name: value for name, value in ILL.items() if name in columns}
    with (copy / "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["steps", "seconds", "eval_return", *cells])
        writer.writeheader()
        writer.writerows({"steps": 1000 * row, "seconds": 10 * row} | cells for row in range(1, 11))
        writer.writerow({"steps": 11_000, "eval_return": "nan"})
    RunFolder(copy).write_summary(summary(run) | {"not_compiled": {"_step": f"it runs mine, {USERS_CODE}"}})
    return copy


@pytest.mark.parametrize("case", long_except(["sac", "bc"], CASES))
def test_each_check_is_made_and_its_advice_is_taken(case, tmp_path):
    agent, given = CASES[case]
    short_run(tmp_path / "run", agent, given)
    short = examine(tmp_path / "run")
    assert short.findings == []
    assert {*short.passed, *short.not_checked, *short.not_applicable} == set(CHECKS)

    ill = with_every_symptom(tmp_path / "run", tmp_path / "ill")
    examination = examine(ill)
    assert list(examination.passed) == ["error"]
    # The checkpoint is still that of the short run.
    unchecked = ["needs-memory"] * (agent != "dreamer") + ["large-policy-step"] * (agent == "a2c")
    assert list(examination.not_checked) == unchecked
    assert set(examination.not_applicable) == set(short.not_applicable)
    for finding in examination.findings:
        assert changes_in(finding.advice) or finding.name == "badly-scaled-observations"
    for change in {change for finding in examination.findings for change in changes_in(finding.advice)}:
        follow(ill, change)


@pytest.mark.long
def test_the_parser_would_notice_an_option_that_the_agent_lacks(tmp_path):
    agent, given = CASES["dyna-ppo"]
    short_run(tmp_path, agent, given | {"capture": False})
    assert follow(tmp_path, "--learner.clip 0.1").agent.options["learner"]["clip"] == "0.1"
    refusals = {"--clip 0.1": "'clip'", "--learner.tau 0.1": "'tau'", "--real-share 0.5": "real_share"}
    for change, words in refusals.items():
        with pytest.raises(rv.ReverieError, match=words):
            follow(tmp_path, change)


@pytest.fixture(scope="module")
def impala_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("impala")
    short_run(out, "impala", {"capture": False})
    return out


@pytest.mark.parametrize(
    "machine",
    [
        {"actors": 2, "queue_depth": 3},
        {"workers": 2, "wait": "any"},
        {"num_envs": 1, "train_between": "episodes"},
    ],
    ids=["actors", "workers", "episodes"],
)
def test_the_advice_suits_how_the_run_collects(machine, impala_run, tmp_path):
    ill = with_every_symptom(impala_run, tmp_path / "ill")
    write_config(ill / "config.toml", read_config(ill / "config.toml") | machine)
    RunFolder(ill).write_summary(summary(ill) | {"status": "failed", "error": "EnvLost: it died"})
    changes = {change for finding in rv.diagnose(ill) for change in changes_in(finding.advice)}
    assert ("--intrinsic rnd" in changes) == ("actors" not in machine)
    assert ("--workers 4 --num-envs 4" in changes) == ("workers" in machine)
    for change in changes:
        follow(ill, change)

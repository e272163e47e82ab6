"""Sampling, pruning, the study and the report."""

import json
import math
import shutil
import statistics
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from PIL import Image

import reverie as rv
from reverie.core.seeding import child_seed
from reverie.experiment.config_file import read_config
from reverie.sweep.study import Study
from tests.experiment.helpers import settings, summary
from tests.quick import long
from tests.sweep.helpers import HILL, TINY, column, job_of, stamps, sweep, sweep_here, table
from tests.sweep.hill import TOP, height

X = "env_kwargs.x"
SEARCH = {"vary": {X: "uniform:-2:2"}, "trials": 10, "startup_trials": 3}


def drawn(out, score, **options):
    """The points of a search whose trials are scored by a formula."""
    job = job_of(out, **options)
    points = []
    for index in range(job.plan.size):
        study = Study(job.plan, job.folder, job.study_name)
        trial, point = study.take(index)
        study.finish(trial, score(point))
        points.append(point)
    return points


def test_tpe_draws_what_optunas_own_loop_does():
    study = optuna.create_study(direction="maximize")
    for index in range(12):
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=child_seed(7, "sampler", index))
        study.optimize(lambda trial: height(trial.suggest_float(X, -2, 2)), n_trials=1)
    options = SEARCH | {"trials": 12, "seed": 7}
    points = drawn("tpe", lambda point: height(point[X]), **options)
    assert points == [trial.params for trial in study.trials]
    assert points[3:] != drawn("random", lambda point: height(point[X]), **options, sampler="random")[3:]


def test_ranges_are_drawn_on_their_own_scales():
    vary = {"lr": "log:1e-6:1e-2", "max_episode_steps": "int:2:8:3"}
    points = drawn("out", lambda _: 0, vary=vary, trials=60, sampler="random")
    exponents = [math.log10(point["lr"]) for point in points]
    assert len(set(exponents)) == 60
    assert -6 <= min(exponents) < max(exponents) <= -2
    assert statistics.fmean(exponents) == pytest.approx(-4, abs=3 * 4 / math.sqrt(12 * 60))
    assert {point["max_episode_steps"] for point in points} == {2, 5, 8}


def test_an_interrupted_trial_keeps_its_setting():
    job = job_of("out", **SEARCH | {"startup_trials": 0})
    study = Study(job.plan, job.folder, job.study_name)
    _, before = study.take(0)
    study.finish(study.take(1)[0], 1.0)
    assert study.take(0)[1] == before
    assert len(study.storage.get_all_trials(0)) == 2


@pytest.mark.parametrize("trials", [5, long(10)])
def test_the_median_rule_prunes_exactly_the_trials_below_it(trials):
    found = sweep_here("out", **SEARCH | {"trials": trials}, seeds=2)
    finished = []
    for trial in found["trials"]:
        score = height(trial["settings"][X])
        is_poor = len(finished) >= 3 and score < statistics.median(finished)
        assert trial["state"] == ("pruned" if is_poor else "finished")
        assert trial["score"] == pytest.approx(score, rel=1e-5)
        runs = sorted(Path(f"out/trials/{trial['index']:04d}").glob("seed-*"))
        # Evaluations are 4 steps apart, and 12 is the first past a quarter of the run.
        assert [summary(run)["steps"] for run in runs] == ([12] if is_poor else [40, 40])
        finished += [] if is_poor else [score]
    assert found["counts"] == {"finished": len(finished), "pruned": trials - len(finished)}
    assert found["best"]["score"] == pytest.approx(max(finished), rel=1e-5)

    storage = optuna.storages.JournalStorage(JournalFileBackend("out/study.journal"))
    study = optuna.load_study(study_name="sweep", storage=storage)
    assert study.best_params == pytest.approx(found["best"]["settings"])
    compared = rv.compare("out", resamples=100)
    assert sorted(each["mean"].value for each in compared.agents.values()) == pytest.approx(
        sorted(finished), rel=1e-5
    )
    assert any(f"left out: {trials - len(finished)}" in warning for warning in compared.warnings)


@pytest.mark.long
def test_halving_prunes_at_its_first_rung():
    found = sweep_here("out", **SEARCH | {"trials": 5}, pruner="halving", prune_after=20, sampler="random")
    scores = column(found, "score")
    # A trial goes on if it is in the better half of those that have reached the rung.
    goes_on = [score >= sorted(scores[: n + 1])[-max((n + 1) // 2, 1)] for n, score in enumerate(scores)]
    assert set(goes_on) == {True, False}
    assert [summary(run)["steps"] for run in sorted(Path("out/trials").glob("*/seed-0"))] == [
        40 if each else 20 for each in goes_on
    ]


@pytest.mark.long
def test_a_search_is_extended_and_repeats_itself():
    options = SEARCH | {"pruner": "none", "startup_trials": 2}
    sweep_here("a", **options | {"trials": 2})
    before = stamps("a/trials")
    extended = sweep_here("a", **options | {"trials": 4})
    assert before.items() < stamps("a/trials").items()
    assert extended["trials"] == sweep_here("b", **options | {"trials": 4})["trials"]


def test_the_report_names_the_best_setting_and_the_option_that_matters():
    found = sweep_here("out", vary={X: [-1.0, 0.25, 1.0], "env_kwargs.y": [0, 1]})
    expected = [height(x, y) for x in (-1.0, 0.25, 1.0) for y in (0, 1)]
    assert [float(row["score"]) for row in table("out")] == pytest.approx(expected, rel=1e-5)
    assert found["best"]["settings"] == {X: 0.25, "env_kwargs.y": 1}
    # x makes all but 0.005% of the variance.
    assert found["importance"][X] > 0.9
    assert sum(found["importance"].values()) == pytest.approx(1)
    for name in ("history", "importance"):
        with Image.open(f"out/{name}.png") as image:
            assert len(image.getcolors(2**24)) > 10
    again = rv.train(config="out/best.toml", out="again", capture=False)
    assert again.summary["eval_return"] == pytest.approx(height(0.25, 1), rel=1e-5)
    assert settings("again") == settings("out/trials/0003/seed-0")


def test_the_best_file_keeps_what_was_varied_and_what_changes_learning():
    options = {"agent": "impala", "vary": {"worker_restarts": [7, 8]}, "queue_depth": 2, "threads": 1}
    job = job_of("out", **options)
    for index in range(2):
        job.run_trial(index)
    rv.run_sweep(env=HILL, out="out", **TINY | options)
    best = read_config("out/best.toml")
    assert (best["worker_restarts"], best["actors"], best["queue_depth"]) == (7, 0, 2)
    assert not {"seed", "device", "threads", "workers", "ray_address"} & set(best)


def test_a_setting_that_failed_on_a_seed_is_not_the_best():
    def fail_one(event):
        if Path("out/trials/0001").exists() and not Path("out/trials/0002").exists():
            raise rv.ReverieError("Out of luck.")

    options = {"vary": {X: [TOP, 1.0]}, "seeds": 2}
    job = job_of("out", **options)
    job.callbacks.append(fail_one)
    for index in range(4):
        job.run_trial(index)
    found = sweep("out", **options)
    assert column(found, "error") == [None, "Out of luck.", None, None]
    assert found["best"]["settings"] == {X: 1.0}


def test_a_sweep_with_no_finished_trial_is_an_error():
    Path("broken").touch()
    with pytest.raises(rv.ReverieError, match=r"No trial .* finished\. .*the hill gave way"):
        sweep_here("out", seeds=2, env_kwargs={"fault": "raise"})
    assert [row["state"] for row in table("out")] == ["failed", "failed"]
    with pytest.raises(rv.ReverieError, match="has no finished run yet"):
        rv.compare("out")


def test_text_stays_text_in_the_table_and_in_commands(capsys):
    notes = ["=1+1", 'a,"b"\nc', "naïve"]
    sweep_here("my $(sweep)", vary={"env_kwargs.note": notes})
    assert [row["env_kwargs.note"] for row in table("my $(sweep)")] == ["'=1+1", *notes[1:]]
    assert f"--config '{Path.cwd()}/my $(sweep)/best.toml'" in capsys.readouterr().out


def test_only_the_thirty_best_settings_are_compared():
    job_of("out", seeds=1).run_trial(0)
    for index in range(1, 33):
        trial = shutil.copytree("out/trials/0000", Path(f"out/trials/{index:04d}"))
        (trial / "trial.json").write_text(json.dumps({"version": 1, "labels": {"n": index}}))
        scored = summary(trial / "seed-0") | {"eval_return": index}
        (trial / "seed-0/summary.json").write_text(json.dumps(scored))
    compared = rv.compare("out", resamples=100)
    assert set(compared.agents) == {f"a2c n={index}" for index in range(3, 33)}
    assert any("Of the 33 settings" in warning for warning in compared.warnings)


@pytest.mark.long
def test_agents_and_envs_are_varied_and_compared():
    options = {"vary": {"agent": ["a2c", "ppo"], "env": [HILL, "CartPole-v1"]}, "out": "out", **TINY}
    options |= {"preset": "none"}
    job = job_of(agent=None, env=None, **options)
    for index in range(4):
        job.run_trial(index)
    assert rv.run_sweep(**options)["best"] is None
    compared = rv.compare("out", resamples=100)
    assert (set(compared.agents), set(compared.tasks)) == ({"a2c", "ppo"}, {HILL, "CartPole-v1"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 80}, "steps was 40 and is now 80"),
        ({"checkpoint_every": 8}, "checkpoint_every was .* and is now 8"),
        ({"checkpoint_seconds": 30}, "checkpoint_seconds was 180.0 and is now 30"),
        ({"seeds": 2}, r"seeds was \[0\] and is now \[0, 1\]"),
        ({"vary": {X: [1, 3]}}, "vary.env_kwargs.x was 1 2 and is now 1 3"),
        ({"vary": {X: [1, 2], "gamma": [0.1, 0.2]}}, "vary.gamma was unset"),
        ({"env_kwargs": {"y": 1}}, "env_kwargs.y was unset"),
        ({"study": "sqlite:///other.db"}, "study was none"),
    ],
)
def test_a_restart_with_other_settings_is_refused(change, message):
    job_of("out", vary={X: [1, 2]})
    before = stamps("out")
    with pytest.raises(rv.ReverieError, match=message):
        sweep("out", **{"vary": {X: [1, 2]}} | change)
    assert stamps("out") == before


@pytest.mark.parametrize("study", [None, long("sqlite:///out/study.db")])
def test_a_sweep_without_its_record_starts_only_if_no_trial_has(study):
    job_of("out", seeds=2, study=study)
    Path("out/sweep.json").unlink()
    Path("out/sweep.log").unlink()
    job_of("out", seeds=2, study=study).run_trial(0)
    Path("out/sweep.json").unlink()
    with pytest.raises(rv.ReverieError, match="not empty, and holds no sweep"):
        sweep("out", seeds=3, study=study)


def test_a_timed_run_is_not_pruned_within_the_first_quarter_of_its_time(monkeypatch):
    """The usual steps of its agent say nothing of how long it is."""

    def let_time_pass(event):
        event.status.seconds += 100

    options = {"steps": None, "seconds": 4000, "eval_every": 8}
    monkeypatch.setattr(Study, "should_prune", lambda *_: True)
    job = job_of("out", vary={X: "uniform:0:4"}, trials=1, **options)
    job.callbacks.append(let_time_pass)
    job.run_trial(0)
    pruned = summary("out/trials/0000/seed-0")
    assert pruned["status"] == "stopped"
    assert pruned["seconds"] >= 1000


def test_half_a_line_in_the_journal_costs_nothing():
    job_of("out", vary={X: [1, 2]}).run_trial(0)
    with Path("out/study.journal").open("a") as journal:
        journal.write('{"op_code":4,"wor')
    before = stamps("out/trials")
    assert sweep_here("out", vary={X: [1, 2]})["counts"] == {"finished": 2}
    assert before.items() < stamps("out/trials").items()


@pytest.mark.long
def test_sweeps_share_a_database_but_not_a_study():
    url = "sqlite:///studies.db"
    sweep_here("a/out", vary={X: [1, 2]}, study=url)
    sweep_here("b/out", vary={X: "uniform:3:4"}, trials=1, study=url)
    studies = [optuna.load_study(study_name=name, storage=url) for name in optuna.get_all_study_names(url)]
    grid, search = sorted(studies, key=lambda study: -len(study.trials))
    assert [trial.value for trial in grid.trials] == pytest.approx([height(1), height(2)], rel=1e-5)
    assert [trial.state for trial in search.trials] == [TrialState.COMPLETE]
    assert not list(Path().rglob("study.journal"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sqlite:///no/such/folder.db", "unable to open database file"),
        ("sqlite:///:memory:", "has no study named"),
        ("nothing://me:hunter2@127.0.0.1/db", "Cannot use the study at nothing://me@127.0.0.1/db"),
        ("nothing://me:hunter2@x@127.0.0.1/db", "as %40"),
    ],
)
def test_a_study_that_cannot_be_used_is_refused_without_its_password(url, message):
    with pytest.raises(rv.ReverieError, match=message) as refused:
        sweep("out", seeds=2, study=url)
    assert "hunter2" not in str(refused.value)
    assert not list(Path().glob("out/[!.]*"))

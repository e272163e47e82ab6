"""Tiny sweeps on the hill."""

import csv
from dataclasses import replace
from pathlib import Path

import torch

import reverie as rv
from reverie.sweep.driver import Driver
from reverie.sweep.plan import Plan

HILL = "tests.sweep.hill:Hill"
TINY = {"steps": 40, "num_envs": 1, "hidden": [2], "rollout_steps": 8, "eval_episodes": 2, "device": "cpu"}
TINY |= {"fresh_seeds": 0, "capture": False}


def sweep(out, **options):
    return rv.run_sweep("a2c", HILL, out=out, **TINY | options)


def words(out, line="", **options):
    """The command line that does what `sweep` does."""
    flags = [f"--{name}={value}" for name, value in (TINY | options | {"out": out}).items()]
    return ["sweep", "a2c", HILL, *flags, *line.split()]


def plan_of(agent="a2c", env=HILL, **options):
    return Plan.resolve(agent, env, TINY | options, {})


def job_of(out, **options):
    return replace(Driver(plan_of(out=out, **options), []).job, cores=torch.get_num_threads())


def sweep_here(out, **options):
    """As `sweep`, but the trials run in this process, which saves importing PyTorch for each."""
    job = job_of(out, **options)
    for index in range(job.plan.size):
        job.run_trial(index)
    return sweep(out, **options)


def column(summary, name):
    return [trial[name] for trial in summary["trials"]]


def table(out):
    with (Path(out) / "trials.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def stamps(folder):
    """Any run that is started again writes to its log."""
    files = [file for file in Path(folder).rglob("[!.]*") if file.is_file()]
    assert files
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}

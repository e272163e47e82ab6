"""reverie hub ACTION"""

from pathlib import Path
from statistics import fmean
from typing import Any

from reverie import api
from reverie.analysis.text import aligned, number
from reverie.cli.arguments import Outcome, describe_options, expect, split, switches_of
from reverie.core.coercion import coerce
from reverie.core.errors import unknown
from reverie.core.files import user_path, writing
from reverie.core.terminal import printable
from reverie.deploy.publish import PushConfig, push
from reverie.envs.screen import render_without_screen
from reverie.experiment.dry_run import check_training, check_unread
from reverie.experiment.run_config import RunConfig
from reverie.hub import entries, recorded
from reverie.monitor.writers import as_csv

ACTIONS = """
  list [FOLDER]          The shipped policies and the recorded benchmarks; or the entries in a folder.
  run NAME               Repeat a benchmark from its stored settings. Takes --seeds, and the options of train.
  scores [NAME]          Recorded scores as a table for compare. Takes --out FILE.csv, and --curves.
  push RUN DESTINATION   To a new folder, or to hf://owner/name.
  pull SOURCE            From a folder, from hf://owner/name or from hub://name. Takes --out FOLDER."""
# Their names, and how many must be given.
OPERANDS = {
    "list": ("FOLDER", 0),
    "run": ("NAME", 1),
    "scores": ("NAME", 0),
    "push": ("RUN DESTINATION", 2),
    "pull": ("SOURCE", 1),
}
# Those of run and push are checked by their settings classes.
OPTIONS = {"list": [], "scores": ["out", "curves"], "pull": ["out"]}


def run(words: list[str]) -> Outcome:
    name, operands, options = _parse(words)
    actions = {"list": _list, "run": _run, "scores": _scores, "push": _push, "pull": _pull}
    return actions[name](operands, options)


def validate(words: list[str]) -> None:
    name, operands, options = _parse(words)
    if name == "run":
        for arm in recorded.select(operands[0]).values():
            check_unread(_settings_of(arm) | options, check_training)
    elif name == "push":
        PushConfig(**options)
    elif name == "scores" and operands[0] is not None:
        recorded.select(operands[0], peers=True)


def describe(words: list[str]) -> str:
    return "\n".join([ACTIONS, describe_options("push", PushConfig.fields)])


def _parse(words: list[str]) -> tuple[str, list[Any], dict[str, Any]]:
    operands, options = split(words, {"curves"} | switches_of(PushConfig, RunConfig))
    (name,) = expect(operands[:1], "ACTION", 1)
    if name not in OPERANDS:
        raise unknown("action", name, OPERANDS)
    if name in OPTIONS:
        for option in set(options) - set(OPTIONS[name]):
            raise unknown("option", option, [*OPTIONS[name], "json"])
    return name, expect(operands[1:], *OPERANDS[name]), options


def _list(operands: list[Any], options: dict[str, Any]) -> Outcome:
    (folder,) = operands
    policies = entries.listed(entries.SHIPPED_FOLDER if folder is None else user_path(folder))
    rows = [["Policy", "Agent", "Env", "Return", "Best"]]
    for name, about in policies.items():
        scores = [about.get(key) for key in ("eval_return", "best_return")]
        shown = [number(each) if isinstance(each, float) else "" for each in scores]
        cells = [entries.SHIPPED * (folder is None) + name, about.get("agent"), about.get("env"), *shown]
        rows.append([printable(str(cell)) for cell in cells])
    if folder is not None:
        return Outcome({"policies": policies}, aligned(rows))
    benchmarks = {}
    more = [["Benchmark", "Seeds", "Steps", "Return"]]
    for name, arm in recorded.arms().items():
        steps, score = (fmean(trial[key] for trial in arm["trials"]) for key in ("steps", "score"))
        task = {key: arm[key] for key in ("agent", "env", "settings")}
        benchmarks[name] = {**task, "steps": steps, "score": score}
        more.append([name, str(len(arm["trials"])), f"{steps:,.0f}", number(score)])
    hint = f"Watch one: reverie eval {rows[1][0]} --video policy.gif"
    text = f"{aligned(rows)}\n\n{aligned(more)}\n\n{hint}"
    return Outcome({"policies": policies, "benchmarks": benchmarks}, text)


def _run(operands: list[str], options: dict[str, Any]) -> Outcome:
    chosen = recorded.select(operands[0])
    runs = []
    for name, arm in chosen.items():
        settings = _settings_of(arm) | options
        if len(chosen) > 1 and "out" in options:
            settings["out"] = Path(options["out"], name.partition("/")[2])
        runs += api.train_seeds(**settings)
    return Outcome({"runs": runs})


def _settings_of(arm: recorded.Arm) -> dict[str, Any]:
    return arm["settings"] | {"agent": arm["agent"], "env": arm["env"], "seeds": max(len(arm["trials"]), 3)}


def _scores(operands: list[Any], options: dict[str, Any]) -> Outcome:
    (name,) = operands
    chosen = recorded.arms(peers=True) if name is None else recorded.select(name, peers=True)
    rows = recorded.score_rows(chosen, curves=coerce("curves", bool, options.get("curves", False)))
    data = {"scores": [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]}
    if "out" not in options:
        return Outcome(data, "\n".join(as_csv(rows).splitlines()))
    path = user_path(coerce("out", str, options["out"]))
    with writing(path), path.open("x", encoding="utf-8", newline="") as file:
        file.write(as_csv(rows))
    return Outcome(data, f"Wrote {path}")


def _push(operands: list[str], options: dict[str, Any]) -> Outcome:
    render_without_screen()
    address = push(*operands, **options)
    return Outcome({"destination": address}, f"Pushed to {address}")


def _pull(operands: list[str], options: dict[str, Any]) -> Outcome:
    folder = entries.pull(operands[0], coerce("out", str | None, options.get("out")))
    return Outcome({"path": str(folder)}, f"Pulled into {folder}")

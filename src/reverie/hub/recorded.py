"""The recorded benchmarks that plain training repeats, with their settings, scores and curves."""

import json
import re
from pathlib import Path
from typing import Any

from reverie.core.errors import unknown

FOLDER = Path(__file__).with_name("benchmarks")
# The others measure speed or memory, or need a harness of their own.
REPEATABLE = ("time_to_score", "presets", "toolbox", "suites", "pong", "hopper", "sparse")
OURS = "reverie"
# The label of an arm that only times another again, with nothing compiled yet.
COLD = "cold cache"
Arm = dict[str, Any]


def arms(*, peers: bool = False) -> dict[str, Arm]:
    """By a name such as toolbox/td3-pendulum-v1."""
    found = {}
    for benchmark in REPEATABLE:
        for arm in json.loads((FOLDER / f"{benchmark}.json").read_bytes())["arms"]:
            words = [arm["library"] * (arm["library"] != OURS), arm["agent"], arm["label"]]
            title = " ".join(filter(None, words))
            if (peers or arm["library"] == OURS) and arm["label"] != COLD:
                name = re.sub(r"[^a-z0-9]+", "-", f"{title} {arm['env']}".lower())
                found[f"{benchmark}/{name}"] = arm | {"title": title}
    return found


def select(name: str, *, peers: bool = False) -> dict[str, Arm]:
    """One arm, or all those of a benchmark. An arm's own name will do where only one has it."""
    known = arms(peers=peers)
    wanted = name.strip().lower()
    chosen = {each: arm for each, arm in known.items() if wanted in (each, each.partition("/")[0])}
    alike = [each for each in known if each.partition("/")[2] == wanted]
    if not chosen and len(alike) == 1:
        chosen = {alike[0]: known[alike[0]]}
    if not chosen:
        raise unknown("benchmark", name, [*REPEATABLE, *known], "`reverie hub list` shows them all.")
    return chosen


def score_rows(chosen: dict[str, Arm], *, curves: bool) -> list[list[Any]]:
    """A table that `compare` takes. Its agents differ from a user's own runs by their name."""
    rows: list[list[Any]] = [["agent", "env", "seed", "score", "steps", "return_of"]]
    for name, arm in chosen.items():
        agent = f"{arm['title']} ({name.partition('/')[0]})"
        kind = "evaluation" if {"eval_every", "target_return"} & set(arm["settings"]) else "training"
        for trial in arm["trials"]:
            points = {steps: score for steps, _, score in trial["curve"] if curves and steps < trial["steps"]}
            run = [agent, arm["env"], trial["seed"]]
            rows += [[*run, score, steps, kind] for steps, score in points.items()]
            rows.append([*run, trial["score"], trial["steps"], "evaluation"])
    return rows

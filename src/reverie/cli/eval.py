"""reverie eval RUN"""

from collections.abc import Container
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from reverie import api
from reverie.cli.arguments import Outcome, describe_options, expect, refuse_unknown, split, switches_of
from reverie.core.coercion import coerce
from reverie.core.imports import import_object, is_import_path
from reverie.core.terminal import printable
from reverie.envs.config import EnvConfig
from reverie.envs.opponents import names_function
from reverie.envs.screen import render_without_screen
from reverie.experiment.dry_run import UNKNOWN_ENV, check_env_name
from reverie.experiment.own_secrets import load_with_secrets
from reverie.experiment.policy_file import best_of, find_policy
from reverie.experiment.recipe import choose_agent
from reverie.experiment.sb3.archive import is_archive
from reverie.experiment.scoring import metrics_of, results_of
from reverie.monitor.video import check_video_path

ACTING_OPTIONS = {
    "cvar": "For IQN: act risk-aversely, on this worst fraction of the return distribution.",
    "planner": "For an agent that plans: another planner, or options such as --planner.candidates 256.",
    "horizon": "For an agent that plans: the planning horizon.",
    "particles": "For mpc, pets and ilqr: sampled rollouts of each candidate plan.",
    "gamma": "For mpc, pets and ilqr: the discount factor within a plan.",
}
OWN_OPTIONS = {
    "env": "Another env than the one it was trained on.",
    **ACTING_OPTIONS,
    "demos": "Open no env, and estimate the return from these recorded steps.",
    "columns": "Of a log as demos; by default those of training.",
    "vec_normalize": "For a Stable-Baselines3 .zip: false says that its observations were not normalised.",
    "best": "Take best.safetensors, not the latest policy.",
}
ON_THE_CPU = replace(EnvConfig.fields["device"], default="cpu")


def run(words: list[str]) -> Outcome:
    path, env, options = _parse(words)
    if coerce("best", bool, options.pop("best", False)):
        path = best_of(path)
    record = api.EvaluationConfig(record=options.get("record", False)).record
    if recording := api.recording_folder(record, path):
        options["record"] = recording
    if "video" in options:
        render_without_screen()
    acting = {name: options.pop(name) for name in ACTING_OPTIONS if name in options}
    env = options.pop("env", env)
    policy = _load(path, env, acting, options)
    if "demos" in options:
        options.pop("device", None)
        estimate = api.estimate(policy, **options)
        return Outcome(asdict(estimate) | {"leaves_data": estimate.leaves_data}, str(estimate))
    settings = getattr(policy, "settings", {})
    opponent = "" if "opponent" in options else settings.get("eval_opponent", "")
    imports = [*filter(is_import_path, [settings.get("env", "")]), *filter(names_function, [opponent])]
    if env is None and imports:
        env, options = api.training_task(policy, options, may_import=True)
        print(f"Importing {' and '.join(imports)}, which {path} names.")
    score = api.evaluate(policy, env, **options)
    data: dict[str, Any] = {"mean": score.mean, "std": score.std, "episodes": len(score.returns)}
    data |= metrics_of(score)
    data |= {"returns": score.returns, "lengths": score.lengths, "capped": score.capped}
    if score.costs is not None:
        data["costs"] = score.costs
    against = ""
    if score.opponent is not None:
        data["opponent"] = score.opponent
        against = f" against {printable(score.opponent)}"
    episodes = f"{len(score.returns)} episodes{against}{results_of(score)}"
    lines = [f"Return {score.mean:,.5g} ± {score.std:,.3g} over {episodes}"]
    lines += [f"{name.partition('/')[2]}: {value:.5g}" for name, value in data.items() if "/" in name]
    if "video" in options:
        lines.append(f"Wrote {options['video']}")
    if recording:
        data["recording"] = str(recording)
        lines.append(f"Recorded in {recording}")
    return Outcome(data, "\n".join(lines))


def _load(path: Any, env: str | None, acting: dict[str, Any], options: dict[str, Any]) -> Any:
    """A baseline's function, or a policy. An SB3 file is left to `evaluate`, which knows the env."""
    if names_function(path) and not Path(path).exists():
        return import_object(path)
    if env is not None and not acting and is_archive(find_policy(path)):
        return path
    return load_with_secrets(path, acting, device=options.get("device", "cpu"), may_import=True)


def validate(words: list[str]) -> None:
    _, env, options = _parse(words)
    coerce("best", bool, options.get("best", False))
    config = api.EvaluationConfig(**_among(api.EvaluationConfig.fields, options))
    if config.video is not None:
        check_video_path(Path(config.video))
    for agent in ("iqn", "td-mpc2" if str(options.get("planner")).lower() == "none" else "mpc"):
        kind = choose_agent(agent).source
        kind.Config(**_among(kind.acting_options, options))
    check_env_name(options.get("env", env) or UNKNOWN_ENV, EnvConfig(**_among(EnvConfig.fields, options)))


def describe(words: list[str]) -> str:
    own = describe_options("Evaluation", api.EvaluationConfig.fields | OWN_OPTIONS)
    return "\n".join([own, describe_options("Env", EnvConfig.fields | {"device": ON_THE_CPU})])


def _parse(words: list[str]) -> tuple[Any, str | None, dict[str, Any]]:
    operands, options = split(words, {"best"} | switches_of(api.EvaluationConfig, EnvConfig))
    path, env = expect(operands, "RUN ENV", 1)
    options = api.without_eval_prefix(options)
    refuse_unknown(options, [*api.EvaluationConfig.fields, *EnvConfig.fields, *OWN_OPTIONS])
    return path, env, options


def _among(names: Container[str], options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}

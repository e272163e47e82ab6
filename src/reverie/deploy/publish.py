"""`push`: a run's policies and records, with a score, a video and a model card, to a hub."""

import json
import re
import shutil
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from reverie import api
from reverie.core.errors import ReverieError, warn
from reverie.core.files import user_path
from reverie.core.options import Options, option
from reverie.core.sharing import shareable
from reverie.experiment import tensor_file
from reverie.experiment.config_file import write_config
from reverie.experiment.folder import RunFolder
from reverie.experiment.policy_file import find_policy
from reverie.flows.estimation import ValueEstimate
from reverie.hub import entries

COPIED = ("metrics.csv", "curve.png")


class PushConfig(Options):
    video: bool = option(True, "Record a video for the model card, if the env can render.")
    public: bool = option(False, "Let everyone see a repository that this creates.")


def push(run: Any, destination: str | Path, **options: Any) -> str:
    """Write a run, without its checkpoints, to a new folder or to hf://owner/name.

    Takes `video` and `public`.
    """
    config = PushConfig(**options)
    folder = RunFolder(getattr(run, "path", run))
    folder.read_config()
    find_policy(folder.path)
    address = str(destination)
    if not entries.is_address(address):
        entries.check_free(user_path(address))
        with entries.filling(user_path(address)) as staging:
            _assemble(folder, staging, address, config)
        return address
    if entries.parse_repository(address)[1] is not None:
        raise ReverieError("A push goes to a repository's main branch, so name no revision.")
    with tempfile.TemporaryDirectory() as temporary:
        _assemble(folder, Path(temporary), address, config)
        entries.upload(Path(temporary), address, public=config.public)
    return address


def _assemble(run: RunFolder, entry: Path, address: str, config: PushConfig) -> None:
    for name in COPIED:
        if (run.path / name).is_file():
            shutil.copyfile(run.path / name, entry / name)
    own = run.read_config()
    settings = shareable(own)
    summary = shareable(run.read_summary(), own)
    shared = RunFolder(entry)
    write_config(shared.config, settings)
    if summary:
        shared.write_summary(summary)
    _share_policy(run.policy, shared.policy)
    about = {name: settings[name] for name in ("agent", "env")}
    about |= {name: summary.get(name) for name in ("steps", "eval_return", "eval_std", "eval_episodes")}
    if run.best.is_file():
        steps = _share_policy(run.best, shared.best)
        about |= {"best_return": summary.get("best_return"), "best_steps": steps}
    if config.video:
        try:
            _record_video(run, entry, settings)
        except ReverieError as error:
            warn(f"The model card has no video: {error}")
    (entry / "README.md").write_text(_model_card(entry, about, summary, address), encoding="utf-8")
    entries.write_manifest(entry, about)


def _share_policy(source: Path, destination: Path) -> int:
    """Whatever wrote the file, it leaves without secrets. Returns the steps that it was trained for."""
    state = tensor_file.load(source, "policy")
    tensor_file.save(destination, "policy", state | {"settings": shareable(state["settings"])})
    return int(state["steps"])


def _record_video(run: RunFolder, entry: Path, settings: dict[str, Any]) -> None:
    """A robot or an engine must not be woken by a push."""
    if settings.get("live") or str(settings["env"]).startswith("bridge/"):
        raise ReverieError("its env is live.")
    api.evaluate(run.path, episodes=1, video=entry / "replay.mp4")


def _model_card(entry: Path, about: dict[str, Any], summary: dict[str, Any], address: str) -> str:
    source = address if entries.is_address(address) else "PATH"
    lines = ["---", "library_name: reverie", "pipeline_tag: reinforcement-learning"]
    lines += [f"tags: {json.dumps(['reinforcement-learning', about['agent'], about['env']])}", "---", ""]
    lines += [f"# {_as_text(about['agent'])} on {_as_text(about['env'])}", ""]
    if about["eval_return"] is None:
        lines.append("This run has no final score.")
    else:
        lines.append(
            "The last policy has the return "
            f"**{about['eval_return']:,.5g} ± {about['eval_std']:,.3g}** "
            f"after {about['steps']:,} steps, over {about['eval_episodes']} episodes "
            f"({summary['eval_source']})."
        )
    if "eval_cost" in summary:
        limit = RunFolder(entry).read_config().get("cost_limit")
        against = f", against a limit of {limit:,.4g}" if isinstance(limit, int | float) else ""
        lines.append(f"An episode cost **{summary['eval_cost']:,.4g}** on average{against}.")
    if "estimate" in summary:
        estimate = {name: value for name, value in summary["estimate"].items() if name != "leaves_data"}
        lines.append(str(ValueEstimate(**estimate)))
    if "eval_wins" in summary:
        played = "eval_opponent" if summary["eval_source"] == "evaluation episodes" else "opponent"
        results = (f"{summary[f'eval_{name}']} {name}" for name in ("wins", "draws", "losses"))
        lines.append(
            f"Against {_as_text(RunFolder(entry).read_config()[played])} it had {', '.join(results)}."
        )
    if about.get("best_return") is not None:
        lines.append(
            f"\nThe best policy has the return **{about['best_return']:,.5g}** "
            f"after {about['best_steps']:,} steps.\n"
            "That is the highest of the run's evaluations, so on new episodes it may score lower."
        )
    lines += ["", "```python", "import reverie as rv", "", f'policy = rv.load("{source}")']
    if "best_steps" in about:
        lines.append(f'best = rv.load("{source.rstrip("/")}/{entries.BEST}")')
    lines += ["```", ""]
    if (entry / "replay.mp4").exists():
        lines += ["[Watch an episode](replay.mp4)", ""]
    if (entry / "curve.png").exists():
        lines += ["![Learning curve](curve.png)", ""]
    settings = (entry / "config.toml").read_text(encoding="utf-8")
    return "\n".join([*lines, "## Settings", "", textwrap.indent(settings, "    ")])


def _as_text(name: str) -> str:
    return re.sub(r"([\\`*_\[\]<>#|&!~$])", r"\\\1", " ".join(str(name).split()))

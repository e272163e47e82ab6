"""What a run says of itself: `summary.json`, the curve, and its closing words."""

import platform
import shlex
import subprocess
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from signal import Signals
from typing import Any

import torch

from reverie.agents.team import Team
from reverie.core.errors import ReverieError, warn
from reverie.core.files import warning_if_unwritable
from reverie.core.space_format import describe_actions
from reverie.envs.no_env import NO_ENV
from reverie.envs.wrappers import count_faults
from reverie.experiment.run_state import RunState
from reverie.experiment.scoring import metrics_of, results_of
from reverie.experiment.stored_names import given_as_objects
from reverie.flows.estimation import ValueEstimate
from reverie.flows.evaluation import Evaluation
from reverie.flows.model_flow import ModelFlow
from reverie.monitor.logger import Logger
from reverie.monitor.pictures import draw_curve, draw_dreams, draw_model

PACKAGES = ("reverie-rl", "torch", "gymnasium", "numpy")


class Report:
    def __init__(self, state: RunState, logger: Logger) -> None:
        self.state = state
        self.folder = state.folder
        self.logger = logger
        self.estimate: ValueEstimate | None = None
        self._origin = {"versions": versions(), "git_commit": git_commit()}

    def write(self, status: str, **outcome: Any) -> dict[str, Any]:
        state = self.state
        outcomes = state.flow.graphs.outcomes
        summary = {
            "status": status,
            "stopped_by": None,
            **{name: state.settings[name] for name in ("agent", "env", "env_kwargs", "seed", "precision")},
            **describe_actions(state.flow.env.spec.action_space),
            **state.status.state_dict(),
            "train_return": state.recorder.recent_return,
            "eval_return": None,
            "eval_source": state.scorer.source,
            "best_return": state.scorer.best,
            "env_faults": count_faults(state.flow.env),
            "resumed_from": state.resumed_from,
            "compiled": sorted(name for name, cause in outcomes.items() if cause is None),
            "not_compiled": {name: cause for name, cause in sorted(outcomes.items()) if cause is not None},
        }
        if state.scorer.cost_limit is not None:
            summary["cost_limit"] = state.scorer.cost_limit
        if names := state.flow.env.spec.players:
            summary["players"] = list(names)
        if isinstance(state.agent, Team):
            members = state.agent.members.items()
            summary["roles"] = {role: describe_actions(each.spec.action_space) for role, each in members}
        if state.deadline is not None:
            summary["late_decisions"] = state.deadline.late
        return self.folder.write_summary(summary | outcome | self._origin)

    @property
    def _title(self) -> str:
        settings = self.state.settings
        return f"{settings['agent']} on {'its demos' if settings['env'] == NO_ENV else settings['env']}"

    def announce(self) -> None:
        state, spec = self.state, self.state.flow.env.spec
        verb = "Training" if state.resumed_from is None else f"Resuming from step {state.resumed_from:,}:"
        self.logger.say(
            f"{verb} {self._title} in {self.folder.path} "
            f"(slots: {spec.num_envs}, device: {spec.device}, threads: {torch.get_num_threads()})"
        )
        if state.settings["env"] == NO_ENV or state.settings.get("action_bounds"):
            self.logger.say(f"The actions stay within {spec.action_space}")

    def finish(self, status: str, reason: str, score: Evaluation | None) -> dict[str, Any]:
        outcome: dict[str, Any] = {"stopped_by": reason}
        words = f"{status.capitalize()} at step {self.state.status.steps:,} ({reason})."
        if score is not None:
            outcome |= metrics_of(score)
            outcome |= {
                "eval_std": score.std,
                "eval_episodes": len(score.returns),
                "eval_capped": score.capped,
                "eval_faults": score.faults,
            }
            kind = "last training" if self.state.scorer.env is None else "fresh"
            words += f" Return {score.mean:,.5g} ± {score.std:,.3g} over {len(score.returns)} {kind} episodes"
            if score.wins is not None:
                opponent = self.state.settings["opponent" if kind != "fresh" else "eval_opponent"]
                words += f" against {opponent}"
            words += f"{results_of(score)}."
        if self.estimate is not None:
            outcome["estimate"] = asdict(self.estimate) | {"leaves_data": self.estimate.leaves_data}
            words += f" {self.estimate}"
        if steps := int(getattr(getattr(self.state.flow.agent, "budget", None), "episode_steps", 0)):
            words += f" It spreads its cost_limit over episodes of {steps:,} steps (max_episode_steps)."
        self._draw(score)
        summary = self.write(status, **outcome)
        if faults := summary["env_faults"] + summary.get("eval_faults", 0):
            words += f" The env failed {faults:,} times, and those episodes were abandoned."
        words += f" Saved in {self.folder.path}"
        best = self.state.scorer.best
        is_over = score is not None and not self.state.scorer.keeps_limit(score)
        if score is not None and best is not None and (best > score.mean or is_over):
            within = " within the limit" * (self.state.scorer.cost_limit is not None)
            words += (
                f". An earlier policy scored {best:,.5g}{within}: reverie.load({str(self.folder.best)!r})"
            )
        self.logger.say(words)
        if is_over and best is None:
            warn("No policy that was scored kept the cost_limit, so there is no best one.")
        if self.estimate is not None and self.estimate.leaves_data:
            warn("The policy takes actions that the log does not cover. Try it with care.")
        return summary

    def interrupt(self, received: Signals | None) -> dict[str, Any]:
        cause = received.name if received else self.state.status.stop_reason
        summary = self.write("interrupted", stopped_by=cause)
        self.logger.say(f"Saved at step {self.state.status.steps:,}. To go on: {self._resume_command()}")
        self._draw(None)
        return summary

    def fail(self, error: BaseException, on_disk: str) -> None:
        message = f"{type(error).__name__}: {error}"
        self.logger.note(f"error: {message}")
        advice = f" To go on: {self._resume_command()}" if self.folder.checkpoint_files() else ""
        self.logger.say(f"Stopped at step {self.state.status.steps:,}. {on_disk}{advice}")
        # The disk may be what failed, and the first error is the one to report.
        with suppress(ReverieError):
            self.write(
                "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed",
                error=message,
            )
            self._draw(None)

    def _resume_command(self) -> str:
        path = str(self.folder.path)
        if objects := given_as_objects(self.state.settings):
            arguments = ", ".join(f"{name}=..." for name in objects)
            return f"reverie.resume({path!r}, {arguments})"
        return shlex.join(["reverie", "resume", f"./{path}" if path.startswith("-") else path])

    def _draw(self, score: Evaluation | None) -> None:
        state, title = self.state, self._title
        final = None if score is None else (state.status.steps, score.mean, score.mean_cost)
        across = "updates" if state.flow.is_offline else "real steps"
        with warning_if_unwritable("metrics.csv has the numbers."):
            draw_curve(self.folder.curve, state.recorder.rows, title, final, across, state.scorer.cost_limit)
            if isinstance(self.state.flow, ModelFlow):
                draw_model(self.folder.model_picture, self.state.flow.model_trainer.trace, title)
            elif (check := self.state.flow.attached_hooks.get("foresight")) is not None:
                draw_model(self.folder.model_picture, check.trace(), title)
                if (dreams := check.dreams()) is not None:
                    draw_dreams(self.folder.dream, *(each.numpy(force=True) for each in dreams))


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def git_commit() -> str | None:
    """The commit of the repository that the user works in, if there is one."""
    try:
        command = ["git", "rev-parse", "--verify", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=5).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None

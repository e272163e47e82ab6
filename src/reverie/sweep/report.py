"""A sweep's report: its table, figures, best hyperparameters and summary."""

import itertools
import math
import shlex
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

import matplotlib
import optuna
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reverie.analysis.figures import STYLE, as_png, drawable
from reverie.analysis.statistics import aggregate
from reverie.analysis.text import aligned, number
from reverie.core.files import replacing
from reverie.core.terminal import printable
from reverie.experiment.config_file import storable, write_config
from reverie.experiment.folder import RunFolder
from reverie.experiment.run_config import MACHINE_SETTINGS
from reverie.monitor.logger import Logger
from reverie.sweep.folder import SweepFolder, write_json
from reverie.sweep.plan import Plan, labels_of
from reverie.sweep.results import Result, Setting, for_spreadsheet, ranked
from reverie.sweep.study import quiet_optuna

SHOWN_SETTINGS = 10
# Without them, the best settings suit any machine. Precision and policy lag change what is learned.
NOT_OF_THE_BEST = {*MACHINE_SETTINGS, "seed"} - {"precision", "actors", "queue_depth"}
FEWEST_SETTINGS = 4
# fANOVA's time grows faster than the number of settings.
MOST_SETTINGS = 300


class SweepReport:
    def __init__(self, plan: Plan, folder: SweepFolder, results: list[Result]) -> None:
        self.plan = plan
        self.folder = folder
        self.results = results
        self.settings = ranked(plan, results)
        self.best = self.settings[0] if self.settings and plan.has_a_best else None
        self.importance = _importance(plan, self.settings) if plan.has_a_best else {}
        self.counts = dict(Counter(each.state for each in results))

    def write_trials(self) -> None:
        """All that needs no fresh seeds, so that it is there while they train."""
        _write(self.folder.table, for_spreadsheet(self.plan, self.results).encode("utf-8-sig"))
        _write(self.folder.history, _draw_history(self.results))
        if self.importance:
            _write(self.folder.importance, _draw_importance(self.importance))
        if self.best is not None:
            first = self.best.first
            settings = RunFolder(self.folder.trial(first.index) / f"seed-{first.seeds[0]}").read_config()
            left_out = NOT_OF_THE_BEST - set(self.plan.axes)
            write_config(self.folder.best, {k: v for k, v in settings.items() if k not in left_out})

    def fresh_returns(self) -> dict[int, float | None]:
        """By seed; None where the run has not finished."""
        if self.best is None:
            return {}
        parent = self.folder.fresh(self.best.first.index)
        summaries = {
            seed: RunFolder(parent / f"seed-{seed}").read_summary() for seed in self.plan.fresh_seeds
        }
        return {seed: summary.get("eval_return") for seed, summary in summaries.items()}

    def write_summary(self) -> dict[str, Any]:
        summary = {
            "path": str(self.folder.path),
            "sampler": self.plan.config.sampler,
            "counts": self.counts,
            "best": self._describe_best(),
            "importance": self.importance,
            "trials": [each.as_dict() for each in self.results],
        }
        return write_json(self.folder.summary, summary)

    def tell(self, logger: Logger) -> None:
        counts = ", ".join(f"{count:,} {state}" for state, count in self.counts.items())
        logger.say(f"Trials: {counts}. They are listed in {self.folder.table}")
        if "failed" in self.counts:
            logger.say("To run the failed ones again, add --retry-failed.")
        if self.best is not None:
            logger.say(f"\n{self._ranking()}\n")
            logger.say(self._conclusion(self.best.score))
            logger.say(f"To train with it: reverie train --config {shlex.quote(str(self.folder.best))}")
        if "finished" in self.counts:
            logger.say(f"To see the trials together: reverie compare {shlex.quote(str(self.folder.path))}")

    def _describe_best(self) -> dict[str, Any] | None:
        if self.best is None:
            return None
        returns = self.fresh_returns()
        scored = [each for each in returns.values() if each is not None]
        return {
            "trial": self.best.first.index,
            "settings": storable(self.best.first.values),
            "score": self.best.score,
            "config": str(self.folder.best),
            "fresh_score": statistics.fmean(scored) if scored else None,
            "fresh_seeds": list(returns),
            "fresh_returns": list(returns.values()),
            "fresh_path": str(self.folder.fresh(self.best.first.index)) if returns else None,
        }

    def _ranking(self) -> str:
        rows = [["Trial", "Return", *map(printable, self.plan.axes)]]
        for setting in self.settings[:SHOWN_SETTINGS]:
            labels = map(printable, labels_of(setting.first.values).values())
            rows.append([str(setting.first.index), number(setting.score), *labels])
        return aligned(rows)

    def _conclusion(self, score: float) -> str:
        words = f"The best setting scored {number(score)} in the sweep"
        returns = self.fresh_returns()
        scored = [each for each in returns.values() if each is not None]
        if not scored:
            return f"{words}. That is biased upwards, as it was selected on that score."
        mean = aggregate(scored)["mean"]
        bounds = f" The 95% interval is {number(mean.low)} to {number(mean.high)}." if len(scored) > 1 else ""
        seeds = str(len(scored)) if len(scored) == len(returns) else f"{len(scored)} of {len(returns)}"
        return f"{words}, and {number(mean.value)} on fresh seeds ({seeds}).{bounds}"


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def _importance(plan: Plan, settings: list[Setting]) -> dict[str, float]:
    """The fraction of the scores' variance that each hyperparameter explains (fANOVA), the largest first.

    It is empty if the scores are too few or all the same.
    """
    if len(settings) < FEWEST_SETTINGS or settings[0].score == settings[-1].score:
        return {}
    # fANOVA would measure a log range on a linear scale, and give each choice a column of its own.
    unit = dict.fromkeys(plan.axes, optuna.distributions.FloatDistribution(0, 1))
    with quiet_optuna():
        study = optuna.create_study(direction="maximize")
        for setting in settings[:: math.ceil(len(settings) / MOST_SETTINGS)]:
            params = {name: axis.position(setting.first.point[name]) for name, axis in plan.axes.items()}
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=dict(unit), value=setting.score)
            )
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
        found = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(each) for name, each in found.items()}


def _draw_history(results: list[Result]) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure = Figure((8, 4))
        axes = figure.subplots()
        finished, pruned = _scores(results, "finished"), _scores(results, "pruned")
        for own, style, name in ((finished, "oC0", "Finished"), (pruned, "vC7", "Pruned, last evaluation")):
            if own:
                axes.plot(list(own), list(own.values()), style, markersize=5, label=name)
        if finished:
            best = list(itertools.accumulate(finished.values(), max))
            across = [*finished, results[-1].index]
            axes.step(across, [*best, best[-1]], "C1", where="post", label="Best so far", zorder=1)
        if failed := [each.index for each in results if each.state == "failed"]:
            # Along the lower edge, since they have no score.
            edge = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(failed, [0] * len(failed), "xC3", label="Failed", **edge)  # type: ignore[arg-type]
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="Trial", ylabel="Return")
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        return as_png(figure)


def _draw_importance(importances: dict[str, float]) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure = Figure((7, 1.1 + 0.4 * len(importances)))
        axes = figure.subplots()
        bars = axes.barh(range(len(importances)), list(importances.values()), 0.6)
        axes.bar_label(bars, [f"{each:.0%}" for each in importances.values()], padding=3)
        axes.set_yticks(range(len(importances)), list(map(drawable, importances)))
        axes.set(
            xlim=(0, 1.08), ylim=(len(importances) - 0.4, -0.6), xlabel="Hyperparameter importance (fANOVA)"
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        return as_png(figure)


def _scores(results: list[Result], state: str) -> dict[int, float]:
    return {each.index: each.score for each in results if each.state == state and each.score is not None}

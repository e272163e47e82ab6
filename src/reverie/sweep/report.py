"""What a sweep leaves in its folder, and its closing words."""

import shlex
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from reverie.analysis.statistics import aggregate
from reverie.analysis.text import aligned, number
from reverie.core.files import replacing
from reverie.core.terminal import printable
from reverie.experiment.config_file import storable, write_config
from reverie.experiment.folder import RunFolder
from reverie.experiment.run_config import MACHINE_SETTINGS
from reverie.monitor.logger import Logger
from reverie.sweep.figures import draw_history, draw_importance
from reverie.sweep.folder import SweepFolder, write_json
from reverie.sweep.importance import importance
from reverie.sweep.plan import Plan, labels_of
from reverie.sweep.results import Result, for_spreadsheet, ranked

SHOWN_SETTINGS = 10
# Without them, the best settings suit any machine. Precision and policy lag change what is learned.
NOT_OF_THE_BEST = {*MACHINE_SETTINGS, "seed"} - {"precision", "actors", "queue_depth"}


class Report:
    def __init__(self, plan: Plan, folder: SweepFolder, results: list[Result]) -> None:
        self.plan = plan
        self.folder = folder
        self.results = results
        self.settings = ranked(plan, results)
        self.best = self.settings[0] if self.settings and plan.has_a_best else None
        self.importance = importance(plan, self.settings) if plan.has_a_best else {}
        self.counts = dict(Counter(each.state for each in results))

    def write_trials(self) -> None:
        """All that needs no fresh seeds, so that it is there while they train."""
        _write(self.folder.table, for_spreadsheet(self.plan, self.results).encode("utf-8-sig"))
        _write(self.folder.history, draw_history(self.results))
        if self.importance:
            _write(self.folder.importance, draw_importance(self.importance))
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
            logger.say(self._verdict(self.best.score))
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

    def _verdict(self, score: float) -> str:
        words = f"The best setting scored {number(score)} in the sweep"
        returns = self.fresh_returns()
        scored = [each for each in returns.values() if each is not None]
        if not scored:
            return f"{words}. That is likely too high, as it was picked for it."
        mean = aggregate(scored)["mean"]
        bounds = f" The 95% interval is {number(mean.low)} to {number(mean.high)}." if len(scored) > 1 else ""
        seeds = str(len(scored)) if len(scored) == len(returns) else f"{len(scored)} of {len(returns)}"
        return f"{words}, and {number(mean.value)} on fresh seeds ({seeds}).{bounds}"


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)

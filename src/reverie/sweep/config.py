"""The settings of a sweep itself. All others are those of `reverie train`."""

from typing import Any, Literal

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option

MOST_TRIALS = 5000
USUAL_TRIALS = 20


class SweepConfig(Options):
    out: str | None = option(None, "The sweep's folder. If it holds this sweep, the sweep goes on.")
    seeds: Any = option(1, "Train each setting on this many seeds, or on a list such as 0,3,7.")
    sampler: Literal["auto", "grid", "random", "tpe"] = option(
        "auto", "auto is a grid, unless there is a range or `trials`; then it is tpe."
    )
    trials: int | None = option(
        None, f"Settings that a search tries; by default {USUAL_TRIALS}.", low=1, high=MOST_TRIALS
    )
    pruner: Literal["auto", "none", "median", "halving"] = option(
        "auto", "What ends a search's poor trials early; auto is median."
    )
    prune_after: int | None = option(
        None, "Steps before a trial can be pruned; by default a quarter of the run.", low=1
    )
    startup_trials: int = option(5, "Trials before tpe steers and median prunes.", low=0)
    fresh_seeds: int = option(5, "New seeds to train the best setting on; 0 skips that.", low=0, high=1000)
    jobs: int | None = option(None, "Trials at once; by default one for each `threads` cores.", low=1)
    ray: bool = option(False, "Run the trials on Ray, which starts on this machine.")
    ray_address: str | None = option(None, "HOST:PORT of a Ray cluster for the trials, or auto.")
    gpus: float = option(0.0, "GPUs that Ray sets aside for each trial, such as 1 or 0.25.", low=0)
    index: int | None = option(None, "Run only this trial, counting from 0, as a task of an array.", low=0)
    study: str | None = option(None, "An Optuna storage URL; by default a journal file in `out`.")
    retry_failed: bool = option(False, "Run the failed trials again.")
    dry_run: bool = option(False, "Check the settings and count the trials, but train nothing.")
    quiet: bool = option(False, "Print nothing but warnings.")

    @property
    def uses_ray(self) -> bool:
        return self.ray or self.ray_address is not None

    def check(self) -> None:
        if self.index is not None and self.out is None:
            raise ReverieError("index needs `out`, so that the tasks of an array find one another.")
        if self.gpus and not self.uses_ray:
            raise ReverieError("gpus is for trials on Ray. Add --ray, or leave it out and name a device.")
        if self.gpus > 1 and not self.gpus.is_integer():
            raise ReverieError(f"Above 1, gpus must be a whole number, not {self.gpus}.")
        if self.sampler == "grid" and self.trials is not None:
            raise ReverieError("A grid tries every setting. Leave out trials, or take the sampler random.")

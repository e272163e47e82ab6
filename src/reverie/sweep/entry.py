"""`run_sweep`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reverie.core.errors import require
from reverie.experiment.config_file import read_config
from reverie.experiment.events import Callback
from reverie.experiment.experiment import check_callbacks
from reverie.monitor.logger import Logger
from reverie.sweep.config import check_address
from reverie.sweep.folder import SweepFolder
from reverie.sweep.plan import Plan
from reverie.sweep.validation import check_space


def run_sweep(
    agent: Any = None,
    env: Any = None,
    *,
    config: str | Path | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> dict[str, Any]:
    """Sweep seeds or hyperparameters, as with `vary={"lr": "log:1e-4:1e-2", "gamma": [0.9, 0.99]}`.

    It takes the options of `train`, and those of `reverie sweep --help`. It returns the sweep's
    summary, or with `index` that one trial's. If `out` holds the same sweep, it goes on with it.
    """
    require("optuna", "sweep")
    from reverie.sweep.driver import Driver

    plan = Plan.resolve(agent, env, options, {} if config is None else read_config(config))
    settings = plan.config
    _require_extras(plan)
    if settings.study is not None:
        check_address(settings.study)
    folder = None if settings.out is None else SweepFolder(settings.out)
    check_space(plan, is_known=folder is not None and folder.holds_sweep)
    if settings.dry_run:
        return _dry_run(plan, folder)
    driver = Driver(plan, check_callbacks(callbacks))
    return driver.run_all() if settings.index is None else driver.run_one(settings.index)


def _require_extras(plan: Plan) -> None:
    """Now, and not after hours of training."""
    if plan.config.uses_ray:
        require("ray", "ray")
    if plan.has_a_best and plan.config.index is None:
        require("sklearn", "sweep")


def _dry_run(plan: Plan, folder: SweepFolder | None) -> dict[str, Any]:
    if folder is not None:
        folder.check_free(plan.config.study)
        if folder.holds_sweep:
            folder.check_same(plan.record())
    runs = plan.size * len(plan.seeds_of(0))
    fresh = len(plan.fresh_seeds) if plan.has_a_best else 0
    Logger(plan.config.quiet).say(
        f"{plan.size:,} trials ({plan.config.sampler}), with the indices 0-{plan.size - 1}. "
        f"They make up to {runs:,} runs, and {fresh:,} more on fresh seeds."
    )
    return {"sampler": plan.config.sampler, "trials": plan.size, "runs": runs, "fresh_runs": fresh}

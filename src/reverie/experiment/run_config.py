"""The settings of a run that belong to neither the agent nor the env."""

from typing import Literal

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option


class RunConfig(Options):
    steps: int | None = option(None, "Real decisions to train for, over all slots.", low=1)
    seconds: float | None = option(
        None, "Stop after this long. Given alone, it lifts the step limit.", above=0
    )
    target_return: float | None = option(None, "Stop once 20 or more evaluation episodes average this.")
    seed: int = option(0, "Every random generator derives from it.", low=0)
    out: str | None = option(None, "The run's folder; by default a new one under runs/.")
    resume_if_exists: bool = option(False, "If `out` holds a run with the same settings, go on with it.")
    threads: int | None = option(None, "CPU threads; by default 1 for a small agent, else all.", low=1)
    eval_every: int | None = option(None, "Steps between evaluations; by default only for a target.", low=1)
    eval_episodes: int = option(20, "Episodes in an evaluation; 0 skips the final one.", low=0, high=10**6)
    eval_max_steps: int | None = option(
        None, "Cap of an evaluation episode; else the env's, or 10,000.", low=1
    )
    checkpoint_every: int | None = option(None, "Steps between checkpoints.", low=1)
    checkpoint_seconds: float | None = option(180.0, "Seconds between checkpoints.", above=0)
    log_every: int | None = option(None, "Steps between rows of metrics; by default 200 rows a run.", low=1)
    train_between: Literal["steps", "episodes"] = option(
        "steps", "episodes: fits, updates, evaluations and saves wait for the episode's end. One slot only."
    )
    control_period: float | None = option(
        None, "Seconds that a decision may take; late ones are logged.", above=0
    )
    quiet: bool = option(False, "Print nothing but warnings.")

    def check(self) -> None:
        if self.resume_if_exists and self.out is None:
            raise ReverieError("resume_if_exists needs `out`, to know where to look.")
        if self.eval_every is not None and self.eval_episodes == 0 and self.target_return is None:
            raise ReverieError("eval_every needs eval_episodes of at least 1.")

    def completed(self, default_steps: int) -> "RunConfig":
        """With every default that depends on another setting worked out."""
        steps = default_steps if self.steps is None and self.seconds is None else self.steps
        span = steps or default_steps
        eval_every = self.eval_every
        if eval_every is None and self.target_return is not None:
            eval_every = min(max(span // 40, 100), 20_000)
        log_every = self.log_every or max(span // 200, 50)
        return self.replace(steps=steps, eval_every=eval_every, log_every=log_every)


# They say how to start a run, not what it is, so config.toml leaves them out.
UNRECORDED = ("out", "resume_if_exists", "quiet")
# They follow the machine, which may be another one after a requeue.
WORKER_SETTINGS = ("workers", "wait", "worker_timeout", "worker_restarts")
MACHINE_SETTINGS = ("device", "threads", "precision", *WORKER_SETTINGS)
CHANGEABLE_ON_RESUME = (
    "device",
    *WORKER_SETTINGS,
    *(name for name in RunConfig.fields if name not in ("seed", "out", "resume_if_exists")),
    "eval_env",
)

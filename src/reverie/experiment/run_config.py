"""The settings of a run that belong to neither the agent nor the env."""

from collections.abc import Mapping
from typing import Any, Literal

from reverie.core.coercion import TRUTH, coerce
from reverie.core.errors import ReverieError
from reverie.core.files import user_path
from reverie.core.options import Option, Options, TableOption, option
from reverie.core.parts import Part, part
from reverie.envs.opponents import LEAGUE, OpponentOption
from reverie.monitor.trackers import WRITERS
from reverie.storage.logs import Columns, is_frame

ARRAYS = "<arrays>"
InitPart = Literal["encoder", "policy", "critic", "model"]


class DemosOption(Option):
    """A name, a DataFrame or arrays. Only a name is stored with the settings."""

    def validate(self, name: str, value: Any) -> Any:
        if is_frame(value):
            return value
        episodes = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(each, Mapping) for each in episodes):
            return value
        if hasattr(value, "episode_indices"):
            return _from_minari(value)
        return coerce(name, str | None, getattr(value, "path", value))

    def record(self, value: Any) -> Any:
        return super().record(value) if value is None or isinstance(value, str) else ARRAYS


def _from_minari(dataset: Any) -> Any:
    """Its folder holds the episodes that were filtered out, too."""
    if list(dataset.episode_indices) == list(range(dataset.storage.total_episodes)):
        return str(dataset.storage.data_path)
    return list(dataset.storage.get_episodes(dataset.episode_indices))


class SourceOption(Option):
    """A name, or a `Run`."""

    def validate(self, name: str, value: Any) -> Any:
        return coerce(name, str | None, getattr(value, "path", value))


class LiveObjectOption(Option):
    """An object from Python, or false."""

    def validate(self, name: str, value: Any) -> Any:
        return False if isinstance(value, str) and TRUTH.get(value.lower()) is False else value


class RecordOption(Option):
    """True, false or a folder."""

    def validate(self, name: str, value: Any) -> bool | str:
        word = str(value).strip().lower()
        if word in TRUTH:
            return TRUTH[word]
        folder = coerce(name, str | None, value)
        # A resume may start from another working folder.
        return str(user_path(folder).absolute()) if folder else False


class RunConfig(Options):
    steps: int | None = option(None, "Env steps to train for, summed over all slots.", low=1)
    seconds: float | None = option(
        None, "Stop after this long. Given alone, it lifts the step limit.", above=0
    )
    target_return: float | None = option(None, "Stop once 20 or more evaluation episodes average this.")
    seed: int = option(0, "Every random generator derives from it.", low=0)
    out: str | None = option(None, "The run's folder; by default a new one under runs/.")
    resume_if_exists: bool = option(False, "If `out` holds a run with the same settings, go on with it.")
    threads: int | None = option(None, "CPU threads; by default 1 for a small agent, else all.", low=1)
    eval_every: int | None = option(
        None, "Steps between evaluations; by default only for a target or a cost_limit.", low=1
    )
    eval_episodes: int = option(20, "Episodes in an evaluation; 0 skips the final one.", low=0, high=10**6)
    eval_max_steps: int | None = option(
        None, "Cap of an evaluation episode; else the env's, or 10,000.", low=1
    )
    eval_opponent: Any = OpponentOption(
        "auto",
        "Whom evaluations play. auto: the training opponent, or random for a league or a zero-sum game.",
    )
    league_size: int = option(16, "The most snapshots in a league's pool.", low=2, high=100)
    league_every: int | None = option(None, "Steps between its snapshots; by default 40 in a run.", low=1)
    league_self_play: float = option(0.5, "The share of its games against the learner itself.", low=0, high=1)
    policies: Literal["shared", "separate", "roles"] = option(
        "shared",
        "With several agents: one policy for all, one each, or one for names that differ by a number.",
    )
    checkpoint_every: int | None = option(None, "Steps between checkpoints.", low=1)
    checkpoint_seconds: float | None = option(180.0, "Seconds between checkpoints.", above=0)
    log_every: int | None = option(None, "Steps between rows of metrics; by default 200 rows a run.", low=1)
    log_to: Part = part("none", WRITERS, "Also send the metrics there: one, or several as a,b.", several=True)
    train_between: Literal["steps", "episodes", "auto"] = option(
        "steps",
        "episodes: fits, updates, evaluations and saves wait for the episode's end. One slot only. "
        "auto, the default for a live env: the same, where there is one slot and its episodes end.",
    )
    control_period: float | None = option(
        None, "Seconds that a decision may take; late ones are logged.", above=0
    )
    init_from: Any = SourceOption(
        None, "A run, a policy file or a Stable-Baselines3 .zip whose weights to start from."
    )
    vec_normalize: Any = LiveObjectOption(
        None, "For such a .zip: its live VecNormalize, or false if it had none."
    )
    init_parts: tuple[InitPart, ...] = option(
        (), "Which of its encoder, policy, critic and model to take; by default all that fit."
    )
    demos: Any = DemosOption(
        None, "Recorded steps to learn from: a CSV log, a Minari dataset, a run, or an .npz file."
    )
    columns: Columns = TableOption(  # type: ignore[assignment]
        {}, "Of a log: its obs, action and reward, and any episode, terminated and cost."
    )
    record: Any = RecordOption(
        False, "Write the episodes as a Minari dataset: in the run, or in this folder."
    )
    quiet: bool = option(False, "Print nothing but warnings.")

    def check(self) -> None:
        if self.eval_opponent == LEAGUE:
            raise ReverieError("eval_opponent must stay the same through a run, which a league does not.")
        if self.resume_if_exists and self.out is None:
            raise ReverieError("resume_if_exists needs `out`, to know where to look.")
        if self.columns.given and self.demos is None:
            raise ReverieError("columns needs demos, to know whose.")
        if self.init_parts and self.init_from is None:
            raise ReverieError("init_parts needs init_from, to know whose.")
        if self.eval_every is not None and self.eval_episodes == 0 and self.target_return is None:
            raise ReverieError("eval_every needs eval_episodes of at least 1.")

    def completed(self, default_steps: int, compares_policies: bool = False) -> "RunConfig":
        """With every default that depends on another setting worked out."""
        steps = default_steps if self.steps is None and self.seconds is None else self.steps
        span = steps or default_steps
        eval_every = self.eval_every
        if eval_every is None and self.target_return is not None:
            eval_every = min(max(span // 40, 100), 20_000)
        elif compares_policies and "eval_every" not in self.given and self.eval_episodes:
            eval_every = max(span // 10, 100)
        log_every = self.log_every or max(span // 200, 50)
        return self.replace(steps=steps, eval_every=eval_every, log_every=log_every)


# They say how to start a run, not what it is, so config.toml leaves them out.
UNRECORDED = ("out", "resume_if_exists", "quiet", "vec_normalize")
# They follow the machine, which may be another one after a requeue.
WORKER_SETTINGS = ("workers", "wait", "worker_timeout", "worker_restarts")
DEVICE_SETTINGS = ("device", "precision", "capture", "compile", "storage_device")
ACTOR_SETTINGS = ("actors", "ray_address", "actor_cpus", "queue_depth", "actor_timeout", "actor_restarts")
MACHINE_SETTINGS = ("threads", *DEVICE_SETTINGS, *WORKER_SETTINGS, *ACTOR_SETTINGS)
FIXED_AT_START = (
    "seed",
    "out",
    "resume_if_exists",
    "init_from",
    "init_parts",
    "vec_normalize",
    "demos",
    "columns",
    "policies",
)
CHANGEABLE_ON_RESUME = (
    *DEVICE_SETTINGS,
    *WORKER_SETTINGS,
    *ACTOR_SETTINGS,
    *(name for name in RunConfig.fields if name not in FIXED_AT_START),
    "eval_env",
)

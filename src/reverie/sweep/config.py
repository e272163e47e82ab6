"""The settings of a sweep itself, with what keeps the password of `study` out of files and messages."""

import re
from typing import Any, Literal
from urllib.parse import unquote

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option

MOST_TRIALS = 5000
USUAL_TRIALS = 20
PASSWORD = re.compile(r"(?<=://)([^:/]*):(.*)@")
SECRET_IN_QUERY = re.compile(r"[?&][^=&]*(?:pass|pwd|secret|token|odbc_connect)[^=&]*=([^&]+)", re.IGNORECASE)


class SweepConfig(Options):
    out: str | None = option(None, "The sweep's folder. If it holds this sweep, the sweep goes on.")
    seeds: Any = option(1, "Train each setting on this many seeds, or on a list such as 0,3,7.")
    sampler: Literal["auto", "grid", "random", "tpe"] = option(
        "auto", "auto is a grid; with a range or `trials` it is tpe (tree-structured Parzen estimator)."
    )
    trials: int | None = option(
        None, f"Hyperparameter settings to try; by default {USUAL_TRIALS}.", low=1, high=MOST_TRIALS
    )
    pruner: Literal["auto", "none", "median", "halving"] = option(
        "auto", "Early stopping of a search's poor trials; auto is median."
    )
    prune_after: int | None = option(
        None, "Steps before a trial can be pruned; by default a quarter of the run.", low=1
    )
    startup_trials: int = option(5, "Random trials before tpe starts and median prunes.", low=0)
    fresh_seeds: int = option(5, "New seeds to train the best setting on; 0 skips that.", low=0, high=1000)
    jobs: int | None = option(None, "Trials at once; by default one for each `threads` cores.", low=1)
    ray: bool = option(False, "Run the trials on Ray, which starts on this machine.")
    ray_address: str | None = option(None, "HOST:PORT of a Ray cluster for the trials, or auto.")
    gpus: float = option(0.0, "GPUs that Ray sets aside for each trial, such as 1 or 0.25.", low=0)
    index: int | None = option(None, "Run only this trial, counting from 0, in a job array.", low=0)
    study: str | None = option(None, "An Optuna storage URL; by default a journal file in `out`.")
    retry_failed: bool = option(False, "Run the failed trials again.")
    dry_run: bool = option(False, "Check the settings and count the trials, but train nothing.")
    quiet: bool = option(False, "Print nothing but warnings.")

    @property
    def uses_ray(self) -> bool:
        return self.ray or self.ray_address is not None

    def check(self) -> None:
        if self.index is not None and self.out is None:
            raise ReverieError("index needs `out`, so that the tasks of a job array find one another.")
        if self.gpus and not self.uses_ray:
            raise ReverieError("gpus is for trials on Ray. Add --ray, or leave it out and name a device.")
        if self.gpus > 1 and not self.gpus.is_integer():
            raise ReverieError(f"Above 1, gpus must be a whole number, not {self.gpus}.")
        if self.sampler == "grid" and self.trials is not None:
            raise ReverieError("A grid tries every setting. Leave out trials, or take the sampler random.")


def check_address(url: str) -> None:
    if not re.match(r"[\w+]+://", url):
        raise ReverieError("study must be a URL, such as sqlite:///study.db or postgresql://user@host/name.")
    if any("@" in password for _, password in PASSWORD.findall(url)):
        # The driver would take the rest of the password for the host, and print it.
        raise ReverieError("The URL in study has a second @. Write one that is in a password as %40.")


def without_secrets(url: str) -> str:
    return PASSWORD.sub(r"\1@", url).partition("?")[0]


def scrubbed(text: str, url: str | None) -> str:
    """`text` with the URL's secrets blanked."""
    secrets = [password for _, password in PASSWORD.findall(url or "")] + SECRET_IN_QUERY.findall(url or "")
    for secret in filter(None, secrets):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text

"""`log_to`: a run's rows go on to Weights & Biases, to MLflow, or to a writer of the user's own."""

import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from reverie.core.errors import ReverieError, require, warn
from reverie.core.files import write_text
from reverie.core.options import Configurable, Options, option
from reverie.core.parts import Part
from reverie.core.seeding import forked
from reverie.core.sharing import is_hidden, shareable
from reverie.core.stop_signals import interruptible
from reverie.monitor.recorder import Row


class Writer(Configurable):
    """A subclass writes `write`. It is built with its `Config`, or with its options as keywords."""

    def __init__(self, config: Any = None) -> None:
        self.config = config or self.Config()

    def open(self, folder: Path, settings: dict[str, Any]) -> None:
        """A run starts, or goes on. The settings have dotted names, and no secrets."""

    def write(self, row: Row) -> None:
        """A row of metrics.csv. The one at the last step may come twice, the second time with more in it."""
        raise NotImplementedError

    def close(self, summary: dict[str, Any]) -> None:
        """The run has ended, in whatever way."""


class WandbConfig(Options):
    project: str = option("reverie", "The project to log to.")
    entity: str | None = option(None, "Its team or user; by default the one that is logged in.")
    group: str | None = option(None, "A name that several runs share.")


class Wandb(Writer):
    """Sends the metrics to Weights & Biases."""

    Config = WandbConfig

    def open(self, folder: Path, settings: dict[str, Any]) -> None:
        config = self.config
        wandb = require("wandb", "wandb")
        # It would also send the command line and the console's text, which the filter never sees.
        discreet = {"x_disable_meta": True, "console": "off"} if is_hidden(settings) else {}
        self.run = wandb.init(
            project=config.project,
            entity=config.entity,
            group=config.group,
            name=folder.name,
            id=_kept_id(folder / "wandb-run.txt", lambda: uuid.uuid4().hex),
            resume="allow",
            reinit="create_new",
            dir=folder,
            settings=wandb.Settings(**discreet),
        )
        self.run.config.update(settings, allow_val_change=True)
        # Its own step could not go back to a checkpoint.
        self.run.define_metric("*", step_metric="steps")

    def write(self, row: Row) -> None:
        self.run.log(dict(row))

    def close(self, summary: dict[str, Any]) -> None:
        self.run.summary.update(_final_metrics(summary))
        self.run.finish(exit_code=int(summary.get("status") == "failed"))


class MlflowConfig(Options):
    experiment: str = option("reverie", "The experiment to log to, at MLFLOW_TRACKING_URI.")


class Mlflow(Writer):
    """Sends the metrics to MLflow, at `MLFLOW_TRACKING_URI`."""

    Config = MlflowConfig

    def open(self, folder: Path, settings: dict[str, Any]) -> None:
        self.client = require("mlflow", "mlflow").MlflowClient()
        self.entities = require("mlflow.entities", "mlflow")
        self.id = _kept_id(folder / "mlflow-run.txt", lambda: self._create(folder.name, settings))
        self.client.update_run(self.id, status="RUNNING")

    def write(self, row: Row) -> None:
        self._log({name: value for name, value in row.items() if name != "steps"}, int(row["steps"]))

    def close(self, summary: dict[str, Any]) -> None:
        self._log(_final_metrics(summary), summary.get("steps", 0))
        statuses = {"failed": "FAILED", "interrupted": "KILLED"}
        self.client.set_terminated(self.id, statuses.get(summary.get("status", "failed"), "FINISHED"))

    def _create(self, name: str, settings: dict[str, Any]) -> str:
        found = self.client.get_experiment_by_name(self.config.experiment)
        experiment = found.experiment_id if found else self.client.create_experiment(self.config.experiment)
        run_id = str(self.client.create_run(experiment, run_name=name).info.run_id)
        params = [self.entities.Param(_plain_name(key), str(value)) for key, value in settings.items()]
        self.client.log_batch(run_id, params=params)
        return run_id

    def _log(self, values: Row, steps: int) -> None:
        now = round(1000 * time.time())
        metrics = [
            self.entities.Metric(_plain_name(name), value, now, steps) for name, value in values.items()
        ]
        self.client.log_batch(self.id, metrics=metrics)


WRITERS = {"none": None, "wandb": Wandb, "mlflow": Mlflow}


class Trackers:
    """A service that fails in mid-run is dropped with a warning, since the run's files hold everything."""

    def __init__(self, choice: Part) -> None:
        self.writers = {member.name: member.build_a(Writer) for member in choice.members}
        for name in self.writers.keys() & WRITERS.keys():
            require(name, name)
        self._open: dict[str, Writer] = {}

    def open(self, folder: Path, settings: dict[str, Any]) -> None:
        for name, writer in self.writers.items():
            try:
                writer.open(folder, shareable(settings))
            except Exception as error:
                raise ReverieError(
                    f"Could not start logging to {name}: {error} Fix that, or set log_to to none, and resume."
                ) from error
            self._open[name] = writer

    def write(self, row: Row) -> None:
        self._tell_each(lambda writer: writer.write(dict(row)))

    def close(self, summary: dict[str, Any]) -> None:
        self._tell_each(lambda writer: writer.close(summary))
        self._open.clear()

    @interruptible
    def _tell_each(self, call: Callable[[Writer], None]) -> None:
        for name, writer in list(self._open.items()):
            try:
                with forked(torch.device("cpu")):
                    call(writer)
            except Exception as error:
                del self._open[name]
                warn(f"Logging to {name} failed, and the run goes on without it: {error!r}")


def _kept_id(file: Path, create: Callable[[], str]) -> str:
    """A resumed run goes on under the same id."""
    if not file.exists():
        write_text(file, create())
    return file.read_text(encoding="utf-8").strip()


def _final_metrics(summary: dict[str, Any]) -> Row:
    names = [name for name, value in summary.items() if type(value) in (int, float) and name != "version"]
    return {f"final/{name}": summary[name] for name in names}


def _plain_name(name: str) -> str:
    """MLflow takes only a few kinds of character."""
    return re.sub(r"[^\w./ -]", "_", name)

"""Opening a run's recording, so that no step gets into it twice."""

import zlib
from pathlib import Path

from reverie.envs.wrappers import is_unrepeatable
from reverie.experiment.runner import Runner
from reverie.storage.datasets import DatasetWriter
from reverie.storage.recording import Recording


def start_recording(runner: Runner, resuming: bool) -> Recording:
    """A real system plays nothing again, so what it recorded after the checkpoint is kept."""
    record, settings, collector = runner.config.record, runner.settings, runner.flow.collector
    path = runner.folder.recording if record is True else Path(record)
    owner = "its own" if record is True else f"{zlib.crc32(bytes(runner.folder.path) + bytes(path)):08x}"
    about = {"algorithm_name": settings["agent"], "description": f"Training on {settings['env']}."}
    writer = DatasetWriter(path, collector.env.spec, about, append=resuming)
    collector.recording = recording = Recording(writer)
    stored = runner.stored_recording
    plays_again = writer.owner == owner and not is_unrepeatable(collector.env)
    if plays_again and stored is not None and stored["name"] == owner:
        recording.load_state_dict(stored)
    else:
        if plays_again and (size := writer.size_when_opened_at(runner.status.steps)):
            writer.cut_back(*size)
        if collector.step is not None:
            recording.add(collector.pending, collector.step)
    writer.claim(owner, runner.status.steps)
    runner.logger.say(f"Recording in {path}")
    return recording

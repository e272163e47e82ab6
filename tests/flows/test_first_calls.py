"""A step's first call is recorded and then stands for every later one, so it must not be a special case."""

import pytest

import reverie as rv
from reverie.compile.recorder import Recorder
from tests.experiment.helpers import COMMON
from tests.formats.make_samples import SAMPLES
from tests.quick import long_except

# Its actors are other processes.
NAMES = [name for name in SAMPLES if name != "impala"]


def operators(recorder):
    return [str(getattr(each, "operator", type(each).__name__)) for each in recorder.tape]


@pytest.mark.parametrize("name", long_except(["daac"], NAMES))
def test_a_second_recording_equals_the_first(name, tmp_path, monkeypatch):
    record = Recorder.record
    pairs = []

    def record_twice(first, function):
        second = Recorder()
        record(first, function)
        record(second, function)
        pairs.append((operators(first), operators(second)))
        raise RuntimeError("Running the step as written brings the steps inside it here too.")

    monkeypatch.setattr(Recorder, "record", record_twice)
    agent, env, options = SAMPLES[name]
    rv.train(agent, env, out=tmp_path, **COMMON | {"num_envs": 1} | options)
    assert pairs
    for first, second in pairs:
        assert first == second

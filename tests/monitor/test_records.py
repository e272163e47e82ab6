"""metrics.csv, TensorBoard's events and the log."""

import warnings

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reverie as rv
from tests.experiment.helpers import rows, stop_at
from tests.experiment.own_parts import Walk
from tests.quick import train


def test_tensorboard_reads_what_the_csv_holds_also_after_a_resume(tmp_path):
    train(tmp_path, eval_every=50, steps=100, callbacks=[stop_at(64)])
    rv.resume(tmp_path)
    rv.resume(tmp_path, steps=200)
    events = EventAccumulator(str(tmp_path))
    events.Reload()
    table = rows(tmp_path)
    names = {name for row in table for name in row} - {"steps"}
    assert names >= {"return", "eval_return", "policy_loss"}
    for name in names:
        written = [(row["steps"], pytest.approx(row[name])) for row in table if name in row]
        read = [(event.step, event.value) for event in events.Scalars(name)]
        # Learning from the last, partial rollout revises the final row. No other step may come twice.
        assert [point for point in read if point[0] < 200] == [point for point in written if point[0] < 200]
        assert read[-1] == written[-1]


def test_a_row_holds_the_mean_since_the_row_before(tmp_path):
    def log_steps(event):
        event.log("at", event.status.steps)

    train(tmp_path, env=Walk, log_every=70, steps=140, log_info=["success"], callbacks=[log_steps])
    first, second = rows(tmp_path)
    assert (first["steps"], first["episodes"], first["updates"]) == (70, 10, 2)
    assert (first["return"], first["length"], first["info/success"]) == (7, 7, 1)
    assert (first["at"], second["at"]) == ((32 + 64 + 70) / 3, (96 + 128 + 140) / 3)


def test_a_late_metric_with_an_awkward_name_gets_its_column(tmp_path):
    def log_late(event):
        if event.status.steps == 100:
            event.log('größe, "net"', 2)
            event.log("=1+1", 3)

    train(tmp_path, callbacks=[log_late])
    late = [row for row in rows(tmp_path) if "'=1+1" in row]
    assert [(row["steps"], row['größe, "net"']) for row in late] == [(100, 2)]


def test_the_log_has_every_warning_even_when_quiet(tmp_path, capsys):
    def build():
        warnings.warn("while building", stacklevel=1)
        return Walk(fault=lambda: warnings.warn("while stepping", stacklevel=1), fault_at=30)

    with pytest.warns(UserWarning) as shown:
        train(tmp_path, env=build, quiet=True, log_info=["sucess"])
    log = (tmp_path / "train.log").read_text()
    for words in ("while building", "while stepping", "log_info names 'sucess'"):
        assert words in log
        assert any(words in str(warning.message) for warning in shown)
    assert capsys.readouterr().out == ""

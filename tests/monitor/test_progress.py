import os
import re
import select
import signal

from tests.experiment import helpers, processes
from tests.quick import train, train_words

LINE = r"step [\d,]+/[\d,]+  return [\d.]+  [\d,]+ steps/s  .*\d:\d\d:\d\d left"
HIDE_CURSOR = "\x1b[?25l"
SHOW_CURSOR = "\x1b[?25h"


def read_until(screen, pattern):
    data = b""
    while not re.search(pattern.encode(), data):
        assert select.select([screen], [], [], processes.PATIENCE)[0], data
        data += os.read(screen, 4096)
    return data.decode(errors="replace")


def test_a_terminal_gets_a_live_bar_and_its_cursor_back_after_ctrl_c(tmp_path):
    screen, terminal = os.openpty()
    words = train_words(tmp_path, steps=10**7)
    with processes.started(processes.command_in_terminal, words, os.ttyname(terminal)) as process:
        running = read_until(screen, LINE)
        os.kill(process.pid, signal.SIGINT)
        ending = read_until(screen, "reverie resume")
        process.join(processes.PATIENCE)
        assert process.exitcode == 130
    os.close(screen)
    os.close(terminal)
    assert HIDE_CURSOR in running
    assert "━" in running
    assert SHOW_CURSOR in ending
    assert "\x1b" not in (tmp_path / "train.log").read_text()


def test_a_terminal_that_closes_costs_no_step(tmp_path):
    screen, terminal = os.openpty()
    words = train_words(tmp_path, env="tests.experiment.own_parts:walk_with_tripwire", steps=10**7)
    with processes.started(processes.command_in_terminal, words, os.ttyname(terminal)) as process:
        read_until(screen, "step [1-9]")
        os.close(screen)
        process.join(processes.PATIENCE)
        assert process.exitcode == 129
    os.close(terminal)
    summary = helpers.summary(tmp_path)
    assert (summary["status"], summary["stopped_by"]) == ("interrupted", "SIGHUP")
    assert helpers.checkpoint_steps(tmp_path)[-1] == summary["steps"] > 0


def test_anything_else_gets_plain_lines(tmp_path, capsys):
    def let_time_pass(event):
        if event.status.steps == 60:
            event.status.seconds += 60

    train(tmp_path, callbacks=[let_time_pass])
    printed = capsys.readouterr().out
    steps = [line.split()[1] for line in printed.splitlines() if re.fullmatch(LINE, line)]
    assert "60/120" in steps
    assert steps[-1] == "120/120"
    assert not re.search("[\x1b\r]", printed)

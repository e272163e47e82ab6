"""Real processes that start quickly, because they are forked from one that has imported PyTorch."""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import reverie as rv
from reverie.cli.main import main
from tests.experiment.helpers import train

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["reverie.public", "tensorboard.compat.proto.event_pb2"])
PATIENCE = 300


@dataclass
class Ending:
    status: int
    output: str


@contextmanager
def started(function, *arguments, output=os.devnull, **keywords):
    process = CONTEXT.Process(target=_child, args=(output, function, arguments, keywords))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def in_process(function, *arguments, **keywords):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "output"
        with started(function, *arguments, output=output, **keywords) as process:
            process.join(PATIENCE)
            return Ending(process.exitcode, output.read_text())


def _child(output, function, arguments, keywords):
    file = os.open(output, os.O_WRONLY | os.O_CREAT)
    os.dup2(file, 1)
    os.dup2(file, 2)
    # The tests may themselves run under nohup.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        function(*arguments, **keywords)
    except KeyboardInterrupt:
        sys.exit(130)


def command(words, tripwire=0):
    os.environ["TRIPWIRE"] = str(int(tripwire))
    sys.exit(main(words))


def command_under_nohup(words, tripwire):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    command(words, tripwire)


def train_until_signal(out, agent, env, number, at, **options):
    def send(event):
        if event.status.steps >= at:
            os.kill(os.getpid(), number)

    train(out, agent, env, callbacks=[send], **options)


def command_with_file_limit(words, limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    command(words)


def resume_and_die_in_a_save(out, limit, **options):
    """The kernel kills the process at the write that passes `limit`, which only a checkpoint does."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    rv.resume(out, **options)


def train_and_hold(out, connection):
    def hold(event):
        connection.send("running")
        connection.recv()

    train(out, callbacks=[hold])


def train_on_one_core(out, **options):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    train(out, **options)


def command_into_closed_pipe(words):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    command(words)


def command_in_terminal(words, terminal):
    os.environ.update(TERM="xterm", COLUMNS="120")
    # As a session's leader it gets the terminal's SIGHUP.
    os.setsid()
    os.dup2(os.open(terminal, os.O_RDWR), 1)
    command(words)

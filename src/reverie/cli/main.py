"""Finds the command, and turns errors into one message and an exit status."""

import ctypes
import importlib
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from reverie import __version__
from reverie.core.errors import ReverieError, unknown
from reverie.core.stop_signals import handling_the_end
from reverie.core.terminal import without_colours

# Each is imported only when it is called, since PyTorch alone takes over a second.
COMMANDS = {
    "train": ("AGENT ENV", "Train an agent, and write a run folder."),
    "resume": ("RUN", "Continue from a run's last checkpoint."),
    "eval": ("RUN [ENV]", "Evaluate a run's policy, or record a video."),
    "list": ("[SECTION]", "Show the agents, parts, presets and extras."),
    "check": ("ENV", "Say what is wrong with an env."),
    "doctor": ("[RUN]", "Say what is wrong with a run; with no RUN, check the installation."),
    "sweep": ("AGENT ENV", "Sweep seeds or hyperparameters, by a grid or a search."),
    "compare": ("SOURCE ...", "Compare agents over seeds and tasks, with confidence intervals."),
    "match": ("PLAYER ...", "Play a round robin between policies, and rate them."),
    "export": ("RUN", "Write a policy as ONNX, for torch.export, or for Godot."),
    "hub": ("ACTION", "List, repeat, push and pull policies and benchmarks."),
    "ask": ("QUESTION", "Answer a question from the manual."),
}
HELP_FLAGS = ("-h", "--help")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # A character that the console lacks must not end a run.
        sys.stdout.reconfigure(errors="replace")
    try:
        # By default a signal ends Python on the spot, which would leave the env of `eval` or `check` open.
        with warnings.catch_warnings(), handling_the_end(lambda number, _: sys.exit(128 + number)):
            warnings.showwarning = _show_warning
            status = _dispatch(words)
        sys.stdout.flush()
        return status
    except ReverieError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Simulators print from C too, which Python's own redirection does not reach."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if not words or words[0] in HELP_FLAGS:
        print(_overview())
        return 0
    name, *rest = words
    if name == "--version":
        print(f"reverie {__version__}")
        return 0
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    # As `python -m` does, so that `my_file:make_env` is found.
    sys.path.insert(0, str(Path.cwd()))
    command = importlib.import_module(f"reverie.cli.{name}")
    if any(word in HELP_FLAGS for word in rest):
        operands, summary = COMMANDS[name]
        print(f"usage: reverie {name} {operands} [--OPTION VALUE ...] [--json]\n\n{summary}")
        print(command.describe([word for word in rest if word not in HELP_FLAGS]))
        return 0
    as_json = "--json" in rest
    with _printing_to_stderr() if as_json else nullcontext():
        outcome = command.run([word for word in rest if word != "--json"])
    if as_json:
        print(json.dumps(outcome.data, indent=2))
    elif outcome.text:
        print(outcome.text)
    return int(outcome.status)


def _overview() -> str:
    lines = [f"  {f'{name} {operands}':<20}{summary}" for name, (operands, summary) in COMMANDS.items()]
    return "\n".join(
        [
            "usage: reverie COMMAND ...",
            "\nModel-based and model-free reinforcement learning.\n",
            *lines,
            "\nTry: reverie train ppo CartPole-v1",
            "Options: reverie COMMAND --help, or reverie train AGENT --help",
        ]
    )


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"warning: {without_colours(str(message))}", file=sys.stderr)

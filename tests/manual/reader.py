"""Follows a page as its reader would: each example in turn, in one folder and one Python session."""

import re
import shlex
import tomllib
from pathlib import Path
from string import Template

import gymnasium
import pytest
import torch

import reverie as rv
from reverie.cli.main import main
from reverie.cli.suggestions import validate
from tests.manual.examples import examples_of
from tests.manual.pages import FIRST_WORK, VARIABLES

# Signs of a hub, a tracker, a cluster, a server or an engine. Such an example is never run.
ELSEWHERE = re.compile(r"\b(?!hub:|sqlite:)\w+://|ray.address|endpoint|wandb|mlflow|bridge/")
# Checking such a command would import its code, or ask for a GPU.
NEEDS_MORE = re.compile(r"examples\.\w+:|--device cuda")
USES_A_RUN = re.compile(r"runs/a\b")
WRITES_THAT_RUN = re.compile(r"""out[ =]["']?runs/a\b""")


class Parsed(BaseException):
    """A command was about to begin its work."""


def follow(name, markdown, given="", cannot_run=()):
    examples = examples_of(markdown)
    session = {"__name__": "__main__", "rv": rv, "gymnasium": gymnasium, "torch": torch}
    exec(given, session)
    first_use = next((each.text for each in examples if USES_A_RUN.search(each.text)), None)
    if first_use and not WRITES_THAT_RUN.search(first_use):
        rv.train("ppo", "CartPole-v1", out="runs/a")
    for example in examples:
        try:
            if any(piece in example.text for piece in cannot_run):
                _check(example)
            else:
                _run(example, session)
        except Exception as error:
            error.add_note(f"In {name}, from line {example.line}:\n{example.text}")
            raise


def check(name, markdown):
    """Without running anything: the syntax of Python and TOML, Reverie's names, and each command's words."""
    for example in examples_of(markdown):
        try:
            _validate(example)
        except Exception as error:
            error.add_note(f"In {name}, from line {example.line}:\n{example.text}")
            raise


def _validate(example):
    if example.kind == "python":
        compile(example.text, "example", "exec")
        assert set(re.findall(r"\brv\.(\w+)", example.text)) <= set(rv.__all__), "No such name."
    elif example.kind == "file":
        tomllib.loads(example.text)
    elif not NEEDS_MORE.search(example.text):
        validate(_words(example))


def _run(example, session):
    assert not ELSEWHERE.search(example.text), "It may reach out, so list it in CANNOT_RUN."
    if example.kind == "python":
        exec(example.text, session)
    elif example.kind == "file":
        Path(example.text.split()[1]).write_text(example.text, encoding="utf-8")
    else:
        assert main(_words(example)) == 0, "The command failed."


def _check(example):
    if example.kind == "python":
        compile(example.text, "example", "exec")
        return
    words = _words(example)
    assert words[0] in FIRST_WORK, f"Say in FIRST_WORK where `{words[0]}` begins its work."
    with pytest.MonkeyPatch.context() as patch:
        for call in FIRST_WORK[words[0]]:
            patch.setattr(call, _stop)
        # Choosing a preset asks for the card.
        patch.setattr("reverie.experiment.presets.resolve_device", lambda _: torch.device("cpu"))
        try:
            main(words)
        except Parsed:
            return
    raise AssertionError("The command was refused.")


def _stop(*_, **__):
    raise Parsed


def _words(example):
    return [Template(word).safe_substitute(VARIABLES) for word in shlex.split(example.text)[1:]]

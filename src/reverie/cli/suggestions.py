"""Checking a command that a model suggests, with the `validate` of that command's file."""

import importlib
import warnings

from reverie.cli.main import COMMANDS, HELP_FLAGS
from reverie.copilot.commands import Parser
from reverie.core.errors import ReverieError, unknown
from reverie.core.imports import NotImported, permitting_only

OWN_WORDS = (*HELP_FLAGS, "--version")


def validate(words: list[str]) -> None:
    """It opens no env and no file that the words name, and imports no module that they name."""
    name, *rest = [*words[1:], "--help"] if words[0] == "help" else words
    if name in OWN_WORDS:
        return
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    command = importlib.import_module(f"reverie.cli.{name}")
    try:
        with permitting_only(()), warnings.catch_warnings(action="ignore"):
            if any(word in HELP_FLAGS for word in rest):
                placeholders = COMMANDS[name][0].split()
                command.describe([word for word in rest if word not in (*HELP_FLAGS, *placeholders)])
            else:
                command.validate([word for word in rest if word != "--json"])
    except NotImported:
        raise ReverieError("It names code, which cannot be checked without importing it.") from None
    except ReverieError:
        raise
    except Exception as error:
        # Whatever a model writes, the answer must still be shown.
        raise ReverieError(f"Checking it raised {type(error).__name__}.") from error


PARSER = Parser(COMMANDS, validate)

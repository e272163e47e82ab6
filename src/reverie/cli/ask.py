"""reverie ask QUESTION"""

import os
from dataclasses import asdict
from typing import Any

from reverie.cli.arguments import Outcome, describe_options, split
from reverie.cli.suggestions import PARSER
from reverie.copilot.answer import AskConfig, ask
from reverie.copilot.text import for_terminal
from reverie.core.errors import unknown

VARIABLES = {"endpoint": "REVERIE_ENDPOINT", "model": "REVERIE_MODEL"}
HINT = "Put the question in quotes, and a key in REVERIE_API_KEY."
KEY = "\nA key is read from REVERIE_API_KEY. Without an endpoint, nothing leaves this machine."


def run(words: list[str]) -> Outcome:
    question, options = _parse(words)
    answer = ask(question, AskConfig(**_from_variables(options) | options), PARSER)
    return Outcome(asdict(answer), for_terminal(answer))


def validate(words: list[str]) -> None:
    AskConfig(**_parse(words)[1])


def describe(words: list[str]) -> str:
    return "\n".join([describe_options("Options", AskConfig.fields), KEY])


def _parse(words: list[str]) -> tuple[str, dict[str, Any]]:
    # A quoted question may start with an option's name, and is still a question.
    operands, options = split([f" {word}" if _is_sentence(word) else word for word in words])
    for name in set(options) - set(AskConfig.fields):
        raise unknown("option", name, AskConfig.fields, HINT)
    return " ".join(operands), options


def _is_sentence(word: str) -> bool:
    return word.startswith("--") and " " in word.partition("=")[0]


def _from_variables(options: dict[str, Any]) -> dict[str, str]:
    """REVERIE_MODEL alone asks for nothing, so that `--endpoint none` turns the model off."""
    found = {name: os.environ[variable] for name, variable in VARIABLES.items() if os.environ.get(variable)}
    endpoint = str((found | options).get("endpoint", "none"))
    return {} if endpoint.lower() in ("", "none") else found

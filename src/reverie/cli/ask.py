"""reverie ask QUESTION"""

import os
import textwrap
from dataclasses import asdict
from typing import Any

from reverie.cli.arguments import Outcome, describe_options, refuse_unknown, split
from reverie.cli.suggestions import PARSER
from reverie.copilot.answer import Answer, AskConfig, ask
from reverie.copilot.manual import PAGES
from reverie.core.terminal import printable

VARIABLES = {"endpoint": "REVERIE_ENDPOINT", "model": "REVERIE_MODEL"}
HINT = "Put the question in quotes, and a key in REVERIE_API_KEY."
KEY = "\nA key is read from REVERIE_API_KEY. Without an endpoint, nothing leaves this machine."
NOT_COVERED = "The manual does not seem to cover this. Try other words, or see `reverie --help`."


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
    refuse_unknown(options, AskConfig.fields, HINT)
    return " ".join(operands), options


def _is_sentence(word: str) -> bool:
    return word.startswith("--") and " " in word.partition("=")[0]


def _from_variables(options: dict[str, Any]) -> dict[str, str]:
    """REVERIE_MODEL alone asks for nothing, so that `--endpoint none` turns the model off."""
    found = {name: os.environ[variable] for name, variable in VARIABLES.items() if os.environ.get(variable)}
    endpoint = str((found | options).get("endpoint", "none"))
    return {} if endpoint.lower() in ("", "none") else found


def for_terminal(answer: Answer) -> str:
    parts: list[str] = []
    if answer.fallback is not None:
        parts.append(f"No answer from the model: {answer.fallback}. Here is what it was to answer from.")
    if answer.answer is not None:
        parts.append(answer.answer)
    if answer.cut_short:
        parts.append("The answer stops here, at --max-tokens.")
    if answer.findings:
        parts += ["The doctor finds:", *(_indented(finding) for finding in answer.findings)]
    elif answer.findings is not None:
        parts.append("The doctor has no finding. `reverie doctor RUN` lists what it could not check.")
    if answer.passages and answer.unknown_words:
        words = ", ".join(f"'{printable(word)}'" for word in answer.unknown_words)
        parts.append(f"The manual never mentions {words}, so the nearest sections may not answer this.")
    return "\n\n".join([*parts, *_from_the_manual(answer)])


def _from_the_manual(answer: Answer) -> list[str]:
    if not answer.passages:
        return [NOT_COVERED]
    cited = [f"[{number}] {each.title} ({each.section})" for number, each in enumerate(answer.passages, 1)]
    place = f"The pages are in {printable(str(PAGES))}"
    if answer.answer is not None:
        return ["\n".join(["A model wrote the answer, and may be wrong. It was given:", *cited]), place]
    texts = [_indented(each.text) for each in answer.passages]
    return [*(f"{title}\n\n{text}" for title, text in zip(cited, texts, strict=True)), place]


def _indented(text: str) -> str:
    return textwrap.indent("\n".join(map(printable, text.split("\n"))), "    ")

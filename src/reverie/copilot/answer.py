"""From a question to an answer."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reverie.copilot.commands import Parser, screen
from reverie.copilot.passages import Passage, find_passages, unknown_words
from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.sharing import shareable

LONGEST_QUESTION = 1000
INSTRUCTION = (
    "You answer questions about Reverie, a reinforcement learning framework. Use only the passages and "
    "findings that you are given, and say so if they do not hold the answer. Cite a passage by its number, "
    "as in [1]. Put each command in backticks. Be brief."
)


class AskConfig(Options):
    run: str | None = option(None, "A run's folder, to add what the doctor finds in it.")
    passages: int = option(3, "Sections to show, or to give to the model.", low=1, high=10)
    endpoint: str | None = option(None, "An OpenAI-compatible address; by default REVERIE_ENDPOINT.")
    model: str | None = option(None, "The model's name there; by default REVERIE_MODEL.")
    timeout: float = option(60.0, "Seconds for the whole reply.", above=0, high=3600)
    max_tokens: int = option(500, "The longest reply to ask for.", low=1, high=100_000)

    def check(self) -> None:
        if self.endpoint and not self.model:
            raise ReverieError("An endpoint needs the name of a model: add --model, or set REVERIE_MODEL.")
        if self.model and not self.endpoint:
            raise ReverieError("A model needs an address: add --endpoint, or set REVERIE_ENDPOINT.")


@dataclass(frozen=True, kw_only=True)
class Answer:
    question: str
    passages: list[Passage]
    """Empty if the manual does not cover the question."""
    unknown_words: list[str]
    """The question's words that the manual lacks, if they are a notable part of it."""
    findings: list[str] | None
    """None if no run was named."""
    answer: str | None = None
    """The model's."""
    commands: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    cut_short: bool = False
    fallback: str | None = None
    """Why the model gave no answer."""


def ask(question: str, config: AskConfig, parser: Parser) -> Answer:
    question = _checked(question)
    findings = None if config.run is None else _findings_of(config.run)
    passages = find_passages(question, config.passages)
    found = Answer(
        question=question, passages=passages, unknown_words=unknown_words(question), findings=findings
    )
    return _with_reply(found, config, parser) if config.endpoint else found


def _checked(question: str) -> str:
    if len(question) > LONGEST_QUESTION:
        raise ReverieError(f"A question has at most {LONGEST_QUESTION:,} characters, not {len(question):,}.")
    if not question.strip():
        raise ReverieError('Ask something, as in: reverie ask "how do I go on after a crash?"')
    # Bytes of another encoding reach Python as surrogates, which can be neither printed nor sent.
    return question.strip().encode(errors="replace").decode()


def _findings_of(run: str) -> list[str]:
    # It imports PyTorch, which a question without a run must not wait for.
    from reverie.doctor.examination import diagnose

    return [str(finding) for finding in diagnose(run)]


def _with_reply(found: Answer, config: AskConfig, parser: Parser) -> Answer:
    # Here, so that with no model no code that could open a connection is even imported.
    from reverie.copilot.endpoint import Endpoint, NoReply

    endpoint = Endpoint(str(config.endpoint), str(config.model), config.timeout, config.max_tokens)
    if not found.passages and not found.findings:
        return found
    messages = [
        {"role": "system", "content": INSTRUCTION},
        {"role": "user", "content": _prompt(found, _settings_of(config.run))},
    ]
    try:
        reply = endpoint.complete(messages)
    except NoReply as reason:
        return replace(found, fallback=str(reason))
    shown = screen(reply.text, parser)
    return replace(
        found,
        answer=shown.text,
        commands=shown.commands,
        withheld=shown.withheld,
        cut_short=reply.is_cut_short,
    )


def _settings_of(run: str | None) -> dict[str, Any] | None:
    if run is None:
        return None
    from reverie.experiment.folder import RunFolder

    try:
        return RunFolder(run).read_config()
    except ReverieError:
        # That is among the doctor's findings.
        return None


def _prompt(found: Answer, settings: dict[str, Any] | None) -> str:
    def outgoing(text: str) -> str:
        """Without secrets, and without the user's name in a path."""
        home = re.escape(str(Path("~").expanduser()))
        return re.sub(rf"{home}(?=[/\\])", "~", shareable(text, settings))

    parts = [f"[{number}] {each.title}\n{each.text}" for number, each in enumerate(found.passages, 1)]
    if found.findings is not None:
        parts.append("\n".join(["Findings in the user's run:", *map(outgoing, found.findings or ["None."])]))
    return "\n\n".join([*parts, f"Question: {outgoing(found.question)}"])

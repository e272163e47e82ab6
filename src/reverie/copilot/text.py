"""An answer for a terminal."""

import textwrap

from reverie.copilot.answer import Answer
from reverie.copilot.manual import PAGES
from reverie.core.terminal import printable

NOT_COVERED = "The manual does not seem to cover this. Try other words, or see `reverie --help`."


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

"""Finding the `reverie` commands in a model's text, and withholding the bad ones."""

import re
import shlex
from collections.abc import Callable, Container
from dataclasses import dataclass

from reverie.core.errors import ReverieError
from reverie.core.terminal import printable

MOST_COMMANDS = 20
START = re.compile(r"(?<![\w.-])(?<!import )(?<!from )reverie(?= +(?:\\\n *)?[\w-])", re.IGNORECASE)
# To the end of the line or the inline code, or to a comment or the next command.
PIECE = r"""(?:
    \\\n
    | (?<=[ =]) (?: "[^"`\n]*" | '[^'`\n]*' )
    | (?! && | (?<=[ ])\# ) [^`\n]
)"""
# A comma between numbers lists them.
END_OF_WORDS = r"(?! (?<=\d),[ ]\d ) (?<=\w)[.,:!?] (?:[ ](?!-)|$) | \*\*"
COMMAND_IN_CODE = re.compile(f"{PIECE}*", re.VERBOSE)
COMMAND_IN_PROSE = re.compile(f"(?: (?!{END_OF_WORDS}) {PIECE} )*", re.VERBOSE | re.MULTILINE)
FENCE = re.compile(r"^ *(?:```|~~~)[^`\n]*\n", re.MULTILINE)
# What precedes a command that stands alone, and not in a sentence.
OPENING = re.compile(r"(?:^[ $>]*|`|&& *)$")


@dataclass(frozen=True)
class Parser:
    """What the command line, a floor above, lends."""

    commands: Container[str]
    validate: Callable[[list[str]], None]
    """Raises a `ReverieError` for words that the program would refuse."""


@dataclass(frozen=True)
class Screened:
    text: str
    commands: list[str]
    withheld: list[str]
    """The reasons."""


def screen(text: str, parser: Parser) -> Screened:
    """The text as it may be shown. It is made printable first, so that what is checked is what is seen."""
    text = "\n".join(printable(line.expandtabs(4)).rstrip() for line in re.split(r"\r?\n", text))
    commands: list[str] = []
    withheld: list[str] = []
    pieces: list[str] = []
    done = 0
    for start in [match.start() for match in START.finditer(text)]:
        if start < done:
            continue
        # A reader copies code whole, so punctuation in it must not end the check.
        pattern = COMMAND_IN_CODE if _ends_in_code(text[:start]) else COMMAND_IN_PROSE
        written = next(pattern.finditer(text, start))[0].rstrip()
        command = " ".join(line.strip() for line in written.split("\\\n"))
        if not _is_meant_to_be_run(command, text[:start].rpartition("\n")[2], parser):
            continue
        is_one_too_many = len(commands) + len(withheld) >= MOST_COMMANDS
        reason = f"Only {MOST_COMMANDS} are checked." if is_one_too_many else _fault_of(command, parser)
        if reason is None:
            commands.append(command)
        else:
            withheld.append(reason)
        pieces += [text[done:start], written if reason is None else f"[command withheld: {reason}]"]
        done = start + len(written)
    return Screened("".join([*pieces, text[done:]]), commands, withheld)


def _ends_in_code(text: str) -> bool:
    is_fenced = len(FENCE.findall(text)) % 2 == 1
    return is_fenced or text.rpartition("\n")[2].count("`") % 2 == 1


def _is_meant_to_be_run(command: str, before: str, parser: Parser) -> bool:
    """As opposed to a sentence about the product, or one that only names a command."""
    program, name, *rest = command.split()
    if name in parser.commands:
        return bool(rest)
    has_options = any(word.startswith("--") for word in [name, *rest])
    return program == "reverie" and (has_options or OPENING.search(before) is not None)


def _fault_of(command: str, parser: Parser) -> str | None:
    if re.search(r"[;|&<>$]", command):
        return "It has one of ; | & < > $, which a shell would act on."
    try:
        words = shlex.split(command)
    except ValueError:
        return "It has an open quote, or ends in a backslash."
    try:
        parser.validate(words[1:])
    except ReverieError as error:
        return printable(str(error))
    return None

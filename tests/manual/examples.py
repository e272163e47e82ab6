"""The examples of a page, in their order."""

import re
import shlex
from dataclasses import dataclass

from markdown_it import MarkdownIt

SHELLS = ("sh", "bash", "shell", "console")
# In running text, a command with one of these is a pattern and not an example.
PLACEHOLDER = re.compile(r"(?<![\w-])[A-Z]{2,}(?![\w-])|\.\.\.")


@dataclass(frozen=True)
class Example:
    line: int
    kind: str
    """python, command, or file: a TOML block whose first line is a comment with its name."""
    text: str


def examples_of(markdown):
    found = []
    for token in MarkdownIt().enable("table").parse(markdown):
        if token.type == "fence":
            found += _of_block(token.map[0] + 2, token.info.strip(), token.content)
        spans = [child.content for child in token.children or [] if child.type == "code_inline"]
        found += [Example(token.map[0] + 1, "command", span) for span in spans if _is_whole_command(span)]
    return found


def _of_block(line, language, text):
    if language in ("python", "py"):
        return [Example(line, "python", text)]
    if language == "toml" and re.match(r"# \S+\.toml\n", text):
        return [Example(line, "file", text)]
    if language not in SHELLS:
        return []
    lines = text.replace("\\\n", " ").splitlines()
    return [Example(line, "command", command) for each in lines for command in _commands_in(each)]


def _commands_in(line):
    """Also those after `exec` or in a pipe, and those that another program is given in quotes."""
    if not re.search(r"\breverie ", line):
        return []
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = []
    words = None
    for word in [*lexer, ";"]:
        if word and set(word) <= set(lexer.punctuation_chars):
            commands += [] if words is None else [shlex.join(words)]
            words = None
        elif words is not None:
            words.append(word)
        elif word.rpartition("/")[2] == "reverie":
            words = ["reverie"]
        elif " " in word:
            commands += _commands_in(word)
    return commands


def _is_whole_command(span):
    return span.startswith("reverie ") and len(span.split()) > 2 and not PLACEHOLDER.search(span)

"""Text of others that is shown in a terminal."""

import re


def without_colours(text: str) -> str:
    """Gymnasium colours its warnings, wherever they go."""
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def printable(name: str) -> str:
    """A control character in a name could steer a terminal, or break a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)

"""Text of others that is shown in a terminal."""


def printable(name: str) -> str:
    """A control character in a name could steer a terminal, or break a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)

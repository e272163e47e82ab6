"""The one filter on all that is made for sharing: it takes out keys, tokens and passwords."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from reverie.core.imports import is_placeholder

HIDDEN = "<secret>"
SHORTEST_ECHO = 4
# Under these, a secret is also looked for by its value. Elsewhere that could blank the name of a part.
FREE_TEXT = ("env_kwargs", "error")

# They match a name's words, in lower case and joined by underscores.
SECRET_NAME = re.compile(
    r"pass(word|wd|phrase|code)|(admin|db|root|user)_?pass|secret|credential|webhook|mnemonic|api_?key|^appid$"
    r"|(access|account|app|auth|client|encryption|licen[cs]e|master|private|service|session|signing|ssh"
    r"|subscription)_?key|^key$|token$|(^|_)(o?auth|authorization|bearer|cookies?|creds|jwt|pass|pw|pwd|sig"
    r"|signature|login)$"
)
# `max_tokens` and `auth_mode` are no secrets, so these count only with a value that is long enough for one.
DOUBTFUL_NAME = re.compile(r"(^|_)(tokens?|o?auth)(_|$)")
SHORTEST_DOUBTFUL = 6
HARMLESS_NAME = re.compile(
    r"_(dir|env|file|kind|length|mode|name|path|size|type|var|variable)$"
    r"|(^|_)(bos|cls|end|eos|mask|pad|sep|start|stop|unk)_token$"
)
# An `obs_key` is no secret and an `openai_key` is, which only the value tells.
RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=_-]{12,}")
# In each, the first group is the secret.
SECRET_SHAPES = [
    re.compile(shape)
    for shape in (
        r"://[^\s:/]*:(\S+)@",
        r"https?://([^\s:/@]+)@",
        r"^[\w.-]+:([^\s:/@]+)@[\w(]",
        # As in the address of a webhook, a bot or a hosted node.
        r"https?://[^\s?#]*?/(?=[\w:-]*\d)(?=[\w:-]*[A-Za-z])((?:bot\d+:)?[\w-]*[A-Za-z0-9]{24}[\w-]*)",
        r"\bBearer +([\w.~+/=-]+)",
        r"^(?:Basic|Token) +(?=\S*[\d=])([\w.~+/=-]{8,})$",
        r"(?<![\w/.-])((?:sk-|xox[a-z]-|glpat-|github_pat_)[\w-]{4,})",
        r"\b((?:hf_|gh[pousr]_|[sr]k_live_|gsk_|AIza)[A-Za-z0-9_-]{20,}|A[KS]IA[A-Z0-9]{16})",
        r"\b(eyJ[\w-]+\.eyJ[\w-]+\.[\w-]*)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*)",
    )
]
# As in a query, a connection string, a header, JSON or a command line. A bare colon is that of `module:Name`.
NAME_IN_TEXT = re.compile(r"""(?<![\w-])(?:(--[\w-]+) +|([\w-]+)(?:["']? *= *|["'] *: *|: +))""")
VALUE_IN_TEXT = re.compile(r""""([^"]+)"|'([^']+)'|(?:(?:Basic|Bearer|Token) +)?([^\s&;"']+)""")


def shareable(value: Any, settings: Mapping[str, Any] | None = None) -> Any:
    """Text, or a table of plain values, with `<secret>` in the place of each secret.

    A secret is known by its name or by its shape. Those of `settings` are also found where text quotes them.
    """
    found: set[str] = set()
    _filtered([settings, value], "", found, None)
    echoes = {form for each in found for form in (each, quote(each, safe=""), unquote(each))}
    longest_first = sorted((each for each in echoes if len(each) >= SHORTEST_ECHO), key=len, reverse=True)
    return _filtered(value, "error" if isinstance(value, str) else "", set(), longest_first)


def is_hidden(value: Any) -> bool:
    """Whether the filter took something out of it."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(is_hidden, value))
    return isinstance(value, str) and HIDDEN in value


def _filtered(value: Any, path: str, found: set[str], echoes: list[str] | None) -> Any:
    """`path` is the value's dotted name, and `found` gains the secrets."""
    if isinstance(value, Mapping):
        return {key: _filtered(item, f"{path}.{key}", found, echoes) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # In a list of arguments, a flag names what follows it.
        flags = ["", *(item if isinstance(item, str) and item.startswith("--") else "" for item in value)]
        is_pair = path.endswith(".") and len(value) == 2
        if is_pair and isinstance(value[0], str) and re.fullmatch(r"[\w-]+", value[0]):
            # In a list of pairs, such as headers: a name and its value.
            flags[1] = value[0]
        items = [_filtered(item, f"{path}.{flags[k]}", found, echoes) for k, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    names = path.split(".")
    if _may_be_secret(value) and any(_is_secret(name, str(value)) for name in names):
        found.add(str(value))
        return HIDDEN
    if not isinstance(value, str):
        return value
    spans = list(_secret_spans(value))
    found.update(value[start:end] for start, end in spans)
    if echoes and any(name in FREE_TEXT for name in names):
        spans += [match.span() for echo in echoes for match in re.finditer(re.escape(echo), value)]
    return _blanked(value, spans)


def _may_be_secret(value: Any) -> bool:
    if type(value) is int:
        # A password of digits arrives from the command line as a number.
        return len(str(value)) >= SHORTEST_ECHO
    return isinstance(value, str) and value not in ("", "none", "<none>") and not is_placeholder(value)


def _is_secret(name: str, value: str) -> bool:
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if HARMLESS_NAME.search(words):
        return False
    if DOUBTFUL_NAME.search(words) and len(value) >= SHORTEST_DOUBTFUL and not value.isdigit():
        return True
    return bool(
        SECRET_NAME.search(words) or (words.endswith(("key", "keys")) and RANDOM_TEXT.fullmatch(value))
    )


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for shape in SECRET_SHAPES:
        yield from (match.span(1) for match in shape.finditer(text))
    for name in NAME_IN_TEXT.finditer(text):
        value = VALUE_IN_TEXT.match(text, name.end())
        if value and _is_secret(name[1] or name[2], value[value.lastindex or 0]):
            yield value.span(value.lastindex or 0)


def _blanked(text: str, spans: list[tuple[int, int]]) -> str:
    pieces = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*pieces, text[done:]])

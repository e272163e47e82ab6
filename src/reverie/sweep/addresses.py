"""Keeping the password of a storage URL out of files and messages."""

import re
from urllib.parse import unquote

from reverie.core.errors import ReverieError

PASSWORD = re.compile(r"(?<=://)([^:/]*):(.*)@")
SECRET_IN_QUERY = re.compile(r"[?&][^=&]*(?:pass|pwd|secret|token|odbc_connect)[^=&]*=([^&]+)", re.IGNORECASE)


def check_address(url: str) -> None:
    if not re.match(r"[\w+]+://", url):
        raise ReverieError("study must be a URL, such as sqlite:///study.db or postgresql://user@host/name.")
    if any("@" in password for _, password in PASSWORD.findall(url)):
        # The driver would take the rest of the password for the host, and print it.
        raise ReverieError("The URL in study has a second @. Write one that is in a password as %40.")


def without_secrets(url: str) -> str:
    return PASSWORD.sub(r"\1@", url).partition("?")[0]


def scrubbed(text: str, url: str | None) -> str:
    """`text` with the URL's secrets blanked."""
    secrets = [password for _, password in PASSWORD.findall(url or "")] + SECRET_IN_QUERY.findall(url or "")
    for secret in filter(None, secrets):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text

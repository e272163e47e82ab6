"""One question to an OpenAI-compatible endpoint."""

import asyncio
import ipaddress
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from reverie.core.errors import ReverieError
from reverie.core.sharing import shareable
from reverie.core.terminal import printable

KEY_VARIABLE = "REVERIE_API_KEY"
PATH = "/chat/completions"
MOST_BYTES = 2**20
LONGEST_REPLY = 16_000
LONGEST_COMPLAINT = 300
# OpenAI's reasoning models refuse these fields, and many local servers know no others. None leaves one out.
REPLACEMENTS = {"max_tokens": "max_completion_tokens", "temperature": None}
CAUSE_OF_STATUS = {
    401: f"it wants a key in {KEY_VARIABLE}, or another one",
    403: f"it does not allow this with the key in {KEY_VARIABLE}",
    404: "it knows no such model or path, and most addresses end in /v1",
    429: "a rate limit or quota was reached",
}


class NoReply(Exception):
    """Why the model gave no answer. It never holds the key, which a server could echo."""


class BadRequest(Exception):
    """The server's own words on what is wrong with a request."""


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut_short: bool


class Endpoint:
    def __init__(self, address: str, model: str, timeout: float, max_tokens: int) -> None:
        self.url = _url_of(address)
        self.model = model
        self.timeout = timeout
        self.max_tokens = max_tokens
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ReverieError(f"{KEY_VARIABLE} holds a space or a character that no key has. Set it again.")
        if self._key and self.url.scheme == "http" and not _is_loopback(self.url.host):
            raise ReverieError(
                f"Over http, {KEY_VARIABLE} would cross the network unencrypted, so nothing was sent. "
                "Use https or a tunnel to this machine, or unset the key."
            )

    def complete(self, messages: list[dict[str, str]]) -> Reply:
        request = {"model": self.model, "messages": messages, "max_tokens": self.max_tokens, "temperature": 0}
        host = self.url.netloc.decode()
        try:
            # A client's own timeouts are for each read, so a trickle would never trip them.
            body = asyncio.run(asyncio.wait_for(self._negotiate(request), self.timeout))
        except TimeoutError:
            raise NoReply(f"the reply took over {self.timeout:g} seconds (--timeout)") from None
        except httpx2.ConnectError:
            raise NoReply(f"could not connect to {host}") from None
        except httpx2.HTTPError as error:
            raise NoReply(f"the exchange with {host} broke off ({type(error).__name__})") from None
        except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
            cause = f"{type(error).__name__}; look at the proxy and certificate variables"
            raise NoReply(f"the request could not be made ({cause})") from None
        reply = _read(body)
        return Reply(self._without_key(reply.text), reply.is_cut_short)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    async def _negotiate(self, request: dict[str, Any]) -> bytes:
        """Ask again without each field that the model does not support."""
        while True:
            try:
                return await self._post(request)
            except BadRequest as error:
                complaint = str(error)
            refused = [name for name in REPLACEMENTS if name in request and name in complaint]
            if not refused or not re.search(r"unsupported|not support", complaint, re.IGNORECASE):
                complaint = self._without_key(complaint)
                cause = printable(shareable(" ".join(complaint.split()))[:LONGEST_COMPLAINT])
                raise NoReply("the endpoint answered with status 400" + (f": {cause}" if cause else ""))
            for name in refused:
                value = request.pop(name)
                if replacement := REPLACEMENTS[name]:
                    request[replacement] = value

    async def _post(self, request: dict[str, Any]) -> bytes:
        # Uncompressed, so that the limit on its size is one on memory.
        headers = {"Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        # A proxy would carry a question for this machine off it.
        uses_proxies = not _is_loopback(self.url.host)
        async with (
            httpx2.AsyncClient(timeout=None, follow_redirects=False, trust_env=uses_proxies) as client,
            client.stream("POST", self.url, json=request, headers=headers) as response,
        ):
            _check_status(response)
            body = bytearray()
            async for piece in response.aiter_raw():
                body += piece
                if len(body) > MOST_BYTES:
                    raise NoReply("the reply was larger than 1 MiB")
            if response.status_code == httpx2.codes.BAD_REQUEST:
                raise BadRequest(_complaint(bytes(body)))
            return bytes(body)


def _url_of(address: str) -> httpx2.URL:
    """No message repeats the address, which may hold a secret."""
    expected = "endpoint must be an http or https address, such as http://127.0.0.1:11434/v1."
    try:
        url = httpx2.URL(address.strip())
        is_whole = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16
    except (httpx2.InvalidURL, ValueError):
        raise ReverieError(expected) from None
    if not is_whole:
        raise ReverieError(expected)
    if url.userinfo:
        raise ReverieError(f"endpoint must not hold a name or password. Put the key in {KEY_VARIABLE}.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix(PATH) + PATH)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


def _check_status(response: httpx2.Response) -> None:
    if response.is_success or response.status_code == httpx2.codes.BAD_REQUEST:
        return
    status = response.status_code
    cause = "a redirect, which is never followed" if response.is_redirect else CAUSE_OF_STATUS.get(status)
    raise NoReply(f"the endpoint answered with status {status}" + (f": {cause}" if cause else ""))


def _complaint(body: bytes) -> str:
    try:
        reply = json.loads(body)
        error = reply.get("error", reply)
        message = error if isinstance(error, str) else error["message"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ""
    return message if isinstance(message, str) and len(message) <= LONGEST_REPLY else ""


def _read(body: bytes) -> Reply:
    try:
        choice = json.loads(body)["choices"][0]
        content = choice["message"]["content"] or ""
        # Some servers leave a reasoning model's thoughts in front of its answer.
        text = re.sub(r"^\s*<think>.*?(</think>|$)", "", content, flags=re.DOTALL).strip()
    except (ValueError, LookupError, TypeError, RecursionError):
        raise NoReply("the reply was not a chat completion") from None
    is_cut_short = choice.get("finish_reason") == "length"
    if not text:
        raise NoReply("the reply was empty" + (" when it reached --max-tokens" if is_cut_short else ""))
    if len(text) > LONGEST_REPLY:
        raise NoReply(f"the reply was longer than {LONGEST_REPLY:,} characters")
    return Reply(text, is_cut_short)

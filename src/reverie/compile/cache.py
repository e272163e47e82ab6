"""Machine code on disk, in the user's cache folder. Any number of processes may share it.

A file appears whole or not at all, and carries a checksum. Whatever goes wrong, the code is compiled again.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

VARIABLE = "REVERIE_CACHE"
MOST_BYTES = 256 * 2**20
SUFFIX = ".kernel"
DIGEST_BYTES = 32
# Files are counted as the disk stores them.
BLOCK_BYTES = 4096


def folder() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_cache_path("reverie")) / "kernels"


def read(name: str) -> bytes | None:
    path = folder() / f"{name}{SUFFIX}"
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[DIGEST_BYTES:]
    if content[:DIGEST_BYTES] != _digest(name, code):
        return None
    with suppress(OSError):
        path.touch()
    return code


def write(name: str, code: bytes) -> None:
    with suppress(OSError):
        # Others must not be able to put code where this user's processes will run it.
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            dir=folder(), prefix="partial-", suffix=SUFFIX, delete=False
        ) as file:
            file.write(_digest(name, code) + code)
        Path(file.name).replace(folder() / f"{name}{SUFFIX}")


def trim() -> None:
    """Delete the files that were used longest ago, until the rest fit."""
    files = []
    with suppress(OSError):
        for entry in os.scandir(folder()):
            with suppress(OSError):
                if entry.name.endswith(SUFFIX):
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += -(-size // BLOCK_BYTES) * BLOCK_BYTES
        if total > MOST_BYTES:
            with suppress(OSError):
                Path(path).unlink()


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()

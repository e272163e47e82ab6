"""An entry of a hub: a few files of known names, and a manifest with their checksums."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reverie.core.errors import ReverieError, require, unknown
from reverie.core.files import PARTIAL_PREFIX, is_taken, user_path, writing

HUGGING_FACE = "hf://"
SHIPPED = "hub://"
SHIPPED_FOLDER = Path(__file__).with_name("policies")
MANIFEST = "reverie-hub.json"
VERSION = 2
POLICY = "policy.safetensors"
BEST = "best.safetensors"
# Nothing else is ever written, so no name can lead out of the folder.
FILES = (POLICY, BEST, "config.toml", "summary.json", "metrics.csv", "curve.png", "replay.mp4", "README.md")
MOST_BYTES = 2**31
MOST_MANIFEST_BYTES = 2**16

Fetch = Callable[[str], Path]


def is_address(name: object) -> bool:
    return isinstance(name, str) and name.startswith((HUGGING_FACE, SHIPPED))


def is_from_hub(policy_file: Path) -> bool:
    """A stranger may have written it, so nothing that it names is imported."""
    return policy_file.with_name(MANIFEST).exists()


def listed(folder: Path) -> dict[str, dict[str, Any]]:
    """The manifest of each entry in a folder."""
    if not folder.is_dir():
        raise ReverieError(f"There is no folder at {folder}.")
    entries = [file.parent for file in sorted(folder.glob(f"*/{MANIFEST}"))]
    return {entry.name: _read_manifest(entry.joinpath, str(entry)) for entry in entries}


def write_manifest(folder: Path, about: dict[str, Any]) -> None:
    files = {name: _checksum(folder / name) for name in FILES if (folder / name).is_file()}
    manifest = {"version": VERSION, **about, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def fetch_policy(address: str) -> Path:
    """The checked policy file, with its manifest beside it. A repository's go to Hugging Face's cache.

    The address may name one of the entry's two policy files, before or after its revision.
    """
    named = re.search(rf"/({re.escape(POLICY)}|{re.escape(BEST)})(?=@|$)", address)
    name = POLICY if named is None else named[1]
    entry = address if named is None else address[: named.start()] + address[named.end() :]
    fetch = _fetcher(entry)
    manifest = _read_manifest(fetch, entry)
    if name not in manifest["files"]:
        raise ReverieError(f"{entry} has no {name}: it holds only its run's last policy.")
    return _checked(fetch, name, manifest, entry)


def pull(source: str | Path, out: str | Path | None = None) -> Path:
    """Copy an entry from a folder, from hf://owner/name or from hub://name into a new folder."""
    address = str(source)
    folder = user_path(out or Path("runs", re.split(r"[/\\]", address.partition("@")[0].rstrip("/\\"))[-1]))
    check_free(folder)
    fetch = _fetcher(address)
    with filling(folder) as staging:
        manifest = _read_manifest(fetch, address)
        for name in manifest["files"]:
            shutil.copyfile(_checked(fetch, name, manifest, address), staging / name)
        shutil.copyfile(fetch(MANIFEST), staging / MANIFEST)
    return folder


def upload(folder: Path, address: str, *, public: bool) -> None:
    """In one commit, so that nobody can pull half of it."""
    repository, _ = parse_repository(address)
    with _hugging_face(address) as api:
        api.create_repo(repository, private=not public, exist_ok=True)
        add = require("huggingface_hub", "hub").CommitOperationAdd
        additions = [add(file.name, file) for file in sorted(folder.iterdir())]
        api.create_commit(repository, additions, commit_message="Push a Reverie policy")


def parse_repository(address: str) -> tuple[str, str | None]:
    match = re.fullmatch(rf"{HUGGING_FACE}(\w[\w.-]*/\w[\w.-]*)/?(?:@(\w[\w./-]*))?", address)
    if match is None:
        raise ReverieError(
            f"A repository is named as hf://owner/name or hf://owner/name@revision, not {address}."
        )
    return match[1], match[2]


def check_free(folder: Path) -> None:
    if is_taken(folder):
        raise ReverieError(f"{folder} is not empty, and is never overwritten. Name another folder.")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a folder to write in. It takes the name of the free `folder` once it is complete."""
    folder = folder.absolute()
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder.parent) as beside:
            staging = Path(beside, "entry")
            staging.mkdir()
            yield staging
            if not folder.exists():
                staging.rename(folder)
                return
            # It may be somebody's working folder. The manifest goes first, as it marks a stranger's files.
            for file in sorted(staging.iterdir(), key=lambda file: file.name != MANIFEST):
                shutil.move(file, folder)


def _fetcher(address: str) -> Fetch:
    if not address.startswith(HUGGING_FACE):
        folder = _local_folder(address)
        return lambda name: _plain_file(folder / name)
    repository, revision = parse_repository(address)

    def download(name: str) -> Path:
        nonlocal revision
        with _hugging_face(address) as api:
            path = Path(api.hf_hub_download(repository, name, revision=revision))
        # The cache names the folder after its commit. So every file comes from that of the first.
        revision = path.parent.name
        return path

    return download


@contextmanager
def _hugging_face(address: str) -> Iterator[Any]:
    library = require("huggingface_hub", "hub")
    try:
        yield library.HfApi(endpoint=os.environ.get("HF_ENDPOINT"), library_name="reverie")
    except ReverieError:
        raise
    except Exception as error:
        # Its errors share no base class, and differ between its versions.
        raise ReverieError(f"Hugging Face failed on {address}: {' '.join(str(error).split())}") from error


def _local_folder(address: str) -> Path:
    name = address.removeprefix(SHIPPED)
    shipped = listed(SHIPPED_FOLDER)
    if name in shipped and (address.startswith(SHIPPED) or not user_path(address).exists()):
        return SHIPPED_FOLDER / name
    if address.startswith(SHIPPED):
        raise unknown("shipped policy", name, shipped)
    if not (user_path(address) / MANIFEST).exists():
        raise ReverieError(f"{address} is not an entry of a hub: it has no {MANIFEST}.")
    return user_path(address)


def _plain_file(path: Path) -> Path:
    if path.is_symlink() or not path.is_file():
        raise ReverieError(f"{path} is missing, or is a link.")
    return path


def _read_manifest(fetch: Fetch, address: str) -> dict[str, Any]:
    with fetch(MANIFEST).open("rb") as file:
        text = file.read(MOST_MANIFEST_BYTES)
    try:
        manifest = dict(json.loads(text))
        names = list(manifest["files"].keys())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ReverieError(f"The {MANIFEST} of {address} is damaged.") from error
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ReverieError(f"{address} has format version {manifest.get('version')!r}. Upgrade Reverie.")
    for name in set(names) - set(FILES):
        raise ReverieError(
            f"{address} lists the file {name!r}, which is no part of an entry. Nothing was taken."
        )
    if POLICY not in names:
        raise ReverieError(f"{address} lists no {POLICY}.")
    return manifest


def _checked(fetch: Fetch, name: str, manifest: dict[str, Any], address: str) -> Path:
    path = fetch(name)
    if path.stat().st_size > MOST_BYTES:
        raise ReverieError(f"The {name} of {address} is over 2 GiB, which is the limit.")
    # A model card is there to be edited by hand.
    if name != "README.md" and _checksum(path) != manifest["files"][name]:
        raise ReverieError(f"The {name} of {address} is damaged or was changed: its checksum is wrong.")
    return path


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

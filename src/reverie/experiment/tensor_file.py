"""Nested state in one safetensors file, with nothing pickled.

The tensors lie under their paths. The rest is JSON in the header, where a tensor stands as
`{"$tensor": path}`; tuples, bytes, arrays and dicts with other keys than text are tagged alike.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from reverie.core.errors import ReverieError
from reverie.core.files import replacing, usual_mode
from reverie.experiment.config_file import check_version
from reverie.experiment.migrations import migrate, newest_version

HEADER_KEY = "reverie"


class DamagedFileError(ReverieError):
    """A stored file is cut short, changed, or not Reverie's."""


def save(path: Path, kind: str, state: Mapping[str, Any]) -> None:
    packer = _Packer()
    outline = packer.pack(state, "")
    header = {"format": kind, "version": newest_version(kind), "state": outline}
    header["checksum"] = _checksum(outline, packer.tensors)
    with replacing(path) as partial:
        mode = usual_mode(partial)
        try:
            save_file(packer.tensors, partial, metadata={HEADER_KEY: json.dumps(header)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        # safetensors makes its files private. The umask decides, as for any file.
        partial.chmod(mode)


def load(path: Path, kind: str) -> dict[str, Any]:
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[HEADER_KEY])
            if header["format"] != kind:
                raise ReverieError(f"{path} holds a {header['format']}, not a {kind}.")
            check_version(header["version"], newest_version(kind), path)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        if header["checksum"] != _checksum(header["state"], tensors):
            raise ValueError("its checksum is wrong")
        state: dict[str, Any] = _unpack(header["state"], tensors)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        cause = f"its header lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedFileError(f"{path} is damaged, or is not a Reverie {kind}: {cause}.") from error
    # Outside the block, since a run falls back from a damaged checkpoint and then deletes it.
    migrate(kind, header["version"], state)
    return state


def _checksum(outline: Any, tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(outline).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


class _Packer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._storages: set[int] = set()

    def pack(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            return {"$tensor": self._keep(value, path)}
        if isinstance(value, np.ndarray):
            return {"$array": self._keep(torch.from_numpy(value.copy()), path)}
        if isinstance(value, bytes):
            return {"$bytes": self._keep(torch.from_numpy(np.frombuffer(value, np.uint8).copy()), path)}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, list | tuple):
            items = [self.pack(item, f"{path}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, Mapping):
            packed = {key: self.pack(item, f"{path}/{key}") for key, item in value.items()}
            if all(isinstance(key, str) and not key.startswith("$") for key in packed):
                return packed
            return {"$pairs": [[self.pack(key, path), item] for key, item in packed.items()]}
        if value is None or isinstance(value, str | int | float):
            return value
        raise ReverieError(
            f"Cannot save {path.lstrip('/')}, a {type(value).__name__}: "
            "a state_dict may hold only tensors, arrays and plain values."
        )

    def _keep(self, tensor: Tensor, path: str) -> str:
        name = path.lstrip("/")
        while name in self.tensors:
            name += "'"
        tensor = tensor.detach().cpu().contiguous()
        # safetensors refuses two tensors on one memory.
        if tensor.untyped_storage().data_ptr() in self._storages or tensor.numel() == 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        self._storages.add(tensor.untyped_storage().data_ptr())
        self.tensors[name] = tensor
        return name


def _unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case list():
            return [_unpack(item, tensors) for item in value]
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy().copy()
        case {"$bytes": name}:
            return tensors[name].numpy().tobytes()
        case {"$tuple": items}:
            return tuple(_unpack(items, tensors))
        case {"$pairs": pairs}:
            return dict(_unpack(pairs, tensors))
        case dict():
            return {key: _unpack(item, tensors) for key, item in value.items()}
    return value

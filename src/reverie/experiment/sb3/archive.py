"""What a Stable-Baselines3 file says of its model. Beside each pickled field, it holds that field as text."""

import io
import json
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from reverie.core.errors import ReverieError, first_line
from reverie.core.terminal import printable

MOST_BYTES = 2**31
MEMBERS = {"data", "policy.pth"}
FAMILIES = {f"stable_baselines3.{module}.policies": module for module in ("common", "sac", "td3", "dqn")}
NUMBER = re.compile(r"[-+]?(?:inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)")
# An entry of a Dict, as Gymnasium prints it and as Gym did.
ENTRY = re.compile(r"""(['"])((?:(?!\1).)*)\1[:,] (\w+)\(((?:[^()]|\([^()]*\))*)\)""", re.DOTALL)


class UnreadableSpace(Exception):
    """The text of a space is cut short, or of a kind that is not known here."""


@dataclass
class Archive:
    path: Path
    data: dict[str, Any]
    weights: dict[str, Tensor]
    variables: dict[str, Tensor]

    def refusal(self, cause: str) -> ReverieError:
        return ReverieError(
            f"Reverie cannot represent the Stable-Baselines3 model {self.path}: {printable(cause)}."
        )

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(self.data.get("policy_kwargs") or {})

    @property
    def agent(self) -> str:
        """The file does not name its algorithm. Its policy's module and its hyperparameters tell."""
        module = self.data["policy_class"].get("__module__")
        if module not in FAMILIES:
            raise self.refusal(
                f"its policy is from {module}, and no standard one of PPO, A2C, SAC, TD3, DDPG or DQN"
            )
        if FAMILIES[module] == "common":
            return "ppo" if "clip_range" in self.data else "a2c"
        is_ddpg = self.keywords.get("n_critics") == 1 and self.data.get("policy_delay") == 1
        return "ddpg" if is_ddpg else FAMILIES[module]

    def space(self, role: str) -> Space:
        """A Dict keeps the order in which the network reads its entries."""
        fields = self.data[f"{role}_space"]
        kind = class_name(fields[":type:"])
        if kind == "Dict":
            entries = ENTRY.findall(fields["spaces"])
            return (
                Dict([(key, _entry(name, text)) for _, key, name, text in entries], sort_keys=False)
                if entries
                else _unreadable(kind)
            )
        if kind == "Box":
            shape = tuple(fields.get("_shape") or fields.get("shape") or ())
            return _box(shape, fields["dtype"], fields["low"], fields["high"], is_exact=role == "action")
        if kind == "Discrete":
            return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
        return _entry(kind, str(fields.get("nvec", fields.get("n"))))


def class_name(text: Any) -> str:
    """Of `<class 'torch.nn.modules.activation.Tanh'>`."""
    return str(text).strip("<>'").rpartition(".")[2]


def _entry(kind: str, text: str) -> Space:
    if kind == "Box" and (box := re.fullmatch(r"(.*), \(([\d, ]*)\), (\w+)", text, re.DOTALL)):
        shape = tuple(map(int, re.findall(r"\d+", box[2])))
        return _box(shape, box[3], box[1], box[1], is_exact=False)
    counts = list(map(int, re.findall(r"-?\d+", text)))
    if kind == "Discrete" and counts:
        return Discrete(counts[0], start=counts[1] if "start" in text else 0)
    if kind == "MultiDiscrete" and counts and not re.search(r"\.\.\.|start|\[\[", text):
        return MultiDiscrete(counts)
    if kind == "MultiBinary" and counts:
        return MultiBinary(counts[0] if len(counts) == 1 else counts)
    return _unreadable(kind)


def _box(shape: tuple[int, ...], dtype: str, low: Any, high: Any, is_exact: bool) -> Box:
    """An observation's bounds matter only to tell an image."""
    kind = np.dtype(dtype).type
    lows, highs = (np.array(NUMBER.findall(str(text)), float) for text in (low, high))
    if is_exact:
        if not len(lows) == len(highs) == np.prod(shape):
            return _unreadable("Box")
        return Box(lows.reshape(shape).astype(kind), highs.reshape(shape).astype(kind), dtype=kind)
    if np.issubdtype(kind, np.floating):
        return Box(-np.inf, np.inf, shape, kind)
    finite = np.concatenate([lows, highs])
    return Box(finite.min(), finite.max(), shape, kind)


def _unreadable(kind: str) -> Any:
    raise UnreadableSpace(kind)


def is_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return set(archive.namelist()) >= MEMBERS
    except (OSError, zipfile.BadZipFile):
        # One that was cut short is then called damaged.
        return path.suffix == ".zip" and path.is_file()


def read_archive(path: Path) -> Archive:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [
                name for name in ("data", "policy.pth", "pytorch_variables.pth") if name in archive.namelist()
            ]
            if sum(archive.getinfo(name).file_size for name in names) > MOST_BYTES:
                raise ReverieError(
                    f"{path} holds over 2 GiB, which is the limit for a Stable-Baselines3 model."
                )
            data = json.loads(archive.read("data"))
            weights, *variables = (_tensors(archive.read(name)) for name in names[1:])
    except pickle.UnpicklingError as error:
        raise ReverieError(
            f"The weights in {path} hold Python objects, which are never unpickled."
        ) from error
    except (OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise ReverieError(f"{path} is damaged: {first_line(error)}.") from error
    return Archive(path, data, weights, next(iter(variables), {}))


def _tensors(data: bytes) -> dict[str, Tensor]:
    return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) or {})

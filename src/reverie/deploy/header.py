"""A policy's description as one C99 header, which includes nothing and allocates nothing."""

import re
from dataclasses import dataclass
from functools import partial
from importlib import resources
from itertools import accumulate
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from reverie.core.records import Spec
from reverie.core.tree import Tree
from reverie.deploy.description import Plain, describe, input_size, mask_width
from reverie.deploy.program import Runner
from reverie.deploy.reference import run_described
from reverie.experiment.policy import TrainedPolicy

HEADER_START = b"/* A policy that Reverie exported."
NUMBERS_IN_A_LINE = 6


@dataclass(frozen=True)
class Footprint:
    """What a call of an exported header needs."""

    flash_bytes: int
    """Of its tables. The code adds one or two thousand, by the compiler."""
    ram_bytes: int
    """Of its buffers on the stack, and of any state."""
    multiply_adds: int


class Header:
    """The statements of `act` read the latest layer from `x` and write the next to `y`. Then they swap."""

    def __init__(self, policy: Plain, file_stem: str) -> None:
        self.policy = policy
        self.name = identifier_of(file_stem)
        self._tables: list[str] = []
        self._statements: list[str] = []
        self._table_bytes = self._multiply_adds = self._width = 0
        self._x, self._y = "first", "second"
        self._buffers: dict[str, int] = {}
        self._state = dict(
            zip(policy["state"], accumulate(policy["state"].values(), initial=0), strict=False)
        )
        """Where each part of the state begins."""
        own = [entry for entry in policy["inputs"] if not entry.get("is_history")]
        self._obs_entries = own
        self._observed = dict(
            zip(
                (tuple(entry["path"]) for entry in own), accumulate(map(_count, own), initial=0), strict=False
            )
        )
        self._sizes = {
            "OBS": sum(map(_count, own)),
            "ACTION": sum(map(_count, policy["actions"])),
            "STATE": sum(policy["state"].values()),
            "MASK": sum(map(mask_width, policy["actions"])) * (policy.get("mask") == "argument"),
        }
        self._write_network()
        self._write_actions()
        self._write_past_actions()

    @property
    def footprint(self) -> Footprint:
        floats = 2 * self._width + sum(self._buffers.values()) + self._sizes["STATE"]
        return Footprint(self._table_bytes, 4 * floats + self._observed_mask_size, self._multiply_adds)

    @property
    def _observed_mask_size(self) -> int:
        return (
            sum(leaf["size"] for leaf in self.policy["mask"])
            if isinstance(self.policy.get("mask"), list)
            else 0
        )

    def write(self, policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None, path: Path) -> Runner:
        """What is checked is the description, since that needs no compiler."""
        path.write_text(self._text(policy.spec), encoding="ascii")
        return partial(run_described, self.policy)

    def _text(self, spec: Spec) -> str:
        buffers = {"first": self._width, "second": self._width} | self._buffers
        declarations = [f"float {name}[{size}];" for name, size in buffers.items()]
        further = {"STATE": ", float *state", "MASK": ", const unsigned char *mask"}
        template = Template(resources.files(__package__).joinpath("policy.h.in").read_text(encoding="utf-8"))
        return template.substitute(
            name=self.name,
            NAME=self.name.upper(),
            layout="\n".join(f" *   {line}" for line in self._layout(spec)),
            sizes="\n".join(
                f"#define {self.name.upper()}_{part}_SIZE {size}"
                for part, size in self._sizes.items()
                if size
            ),
            tables="\n".join(self._tables),
            further="".join(argument for part, argument in further.items() if self._sizes[part]),
            body="\n".join(f"    {line}" for line in [*declarations, *self._statements]),
        )

    def _layout(self, spec: Spec) -> list[str]:
        padding = "zeros" if spec.frame_padding == "zero" else "its first one"
        stack = f"each input is {spec.frame_stack} frames, oldest first; an episode pads them with {padding}"
        lines = [stack] * (spec.frame_stack > 1)
        for array, entries in {"obs": self._obs_entries, "action": self.policy["actions"]}.items():
            for entry, start in zip(entries, accumulate(map(_count, entries), initial=0), strict=False):
                key = re.sub(r"[^\w. -]", "_", ".".join(entry["path"]), flags=re.ASCII)
                count = _count(entry)
                kind = {"choices": "whole number", "bits": "bit"}.get(entry["kind"], "number")
                plural = "s" if count > 1 else ""
                owner = f" of {key}" if key else ""
                lines.append(f"{array}[{start}]: {count} {kind}{plural}{owner}")
        if self._sizes["STATE"]:
            lines.append("state: zeros at an episode's start. Each call updates it")
        if self._sizes["MASK"]:
            lines.append("mask: above 0 for each choice that is allowed, or a null pointer for all")
        return lines

    def _table(self, values: Any) -> str:
        numbers = [_literal(each) for each in np.ravel(values)]
        rows = [
            ", ".join(numbers[start : start + NUMBERS_IN_A_LINE])
            for start in range(0, len(numbers), NUMBERS_IN_A_LINE)
        ]
        name = f"{self.name}_table{len(self._tables)}"
        self._tables.append(
            f"static const float {name}[{len(numbers)}] = {{\n    " + ",\n    ".join(rows) + "\n};"
        )
        self._table_bytes += 4 * len(numbers)
        return name

    def _call(self, helper: str, *arguments: Any) -> None:
        self._statements.append(f"{self.name}_{helper}({', '.join(map(str, arguments))});")

    def _write_network(self) -> None:
        width = 0
        for entry in self.policy["inputs"]:
            self._write_input(entry, f"{self._x} + {width}")
            width += input_size(entry)
        self._width = width
        memory = self.policy.get("memory")
        for number, layer in enumerate(self.policy["layers"]):
            if memory and memory["before_layer"] == number:
                self._write_memory(memory, width)
            width = self._write_layer(layer, self._x, self._y)
            self._x, self._y = self._y, self._x
            self._width = max(self._width, width)

    def _write_input(self, entry: Plain, place: str) -> None:
        is_history = entry.get("is_history")
        source = (
            f"state + {self._state['history']}"
            if is_history
            else f"obs + {self._observed[tuple(entry['path'])]}"
        )
        if entry["kind"] == "choices":
            self._call("one_hot", source, _count(entry), self._table(entry["offsets"]), place, entry["size"])
            return
        # The state holds the history less its padding, so that it starts as zeros.
        mean = np.float32(entry["mean"]) - np.float32(np.ravel(self.policy["padding"]) if is_history else 0)
        self._call(
            "standardise",
            source,
            _count(entry),
            self._table(mean),
            self._table(entry["scale"]),
            _literal(entry["limit"]),
            place,
        )

    def _write_layer(self, layer: Plain, source: str, place: str) -> int:
        outputs, inputs = np.shape(layer["weights"])
        self._multiply_adds += outputs * inputs
        bias = self._table(layer["bias"]) if "bias" in layer else 0
        self._call("linear", source, inputs, self._table(layer["weights"]), bias, place, outputs)
        if layer.get("layer_norm"):
            self._call("layer_norm", place, outputs)
        if layer.get("activation", "none") != "none":
            self._call(f"apply_{layer['activation']}", place, outputs)
        return int(outputs)

    def _write_memory(self, memory: Plain, features: int) -> None:
        """It reads the features and the last action. The next layer gets the features and its output."""
        gates, size = np.shape(memory["from_state"]["weights"])
        actions, kept = self.policy["state"]["action"], f"state + {self._state['memory']}"
        self._buffers |= {"from_inputs": gates, "from_state": gates}
        self._width = max(self._width, features + max(actions, size))
        self._call("copy", f"state + {self._state['action']}", actions, f"{self._x} + {features}")
        self._write_layer(memory["from_inputs"], self._x, "from_inputs")
        self._write_layer(memory["from_state"], kept, "from_state")
        self._call(memory["cell"], "from_inputs", "from_state", kept, size)
        self._call("copy", kept, size, f"{self._x} + {features}")

    def _write_actions(self) -> None:
        mask = self._write_mask()
        place = allowed = 0
        for entry in self.policy["actions"]:
            outputs, own = f"{self._x} + {entry['column']}", f"action + {place}"
            if entry["kind"] == "box":
                bounds = self._table([entry[name] for name in ("center", "half_range", "low", "high")])
                self._call(
                    "box", outputs, _count(entry), bounds, int(entry["tanh"]), int(entry["whole"]), own
                )
            elif entry["kind"] == "bits":
                self._call("bits", outputs, entry["size"], mask, allowed, own)
            else:
                firsts = accumulate(entry["counts"], initial=0)
                for number, (count, start, first) in enumerate(
                    zip(entry["counts"], entry["starts"], firsts, strict=False)
                ):
                    self._call(
                        "choose",
                        f"{outputs} + {first}",
                        count,
                        mask,
                        allowed + first,
                        start,
                        f"{own} + {number}",
                    )
            place += _count(entry)
            allowed += mask_width(entry)

    def _write_mask(self) -> str:
        """Returns the expression that gives it."""
        if not self._observed_mask_size:
            return "mask" if self._sizes["MASK"] else "0"
        self._statements.insert(0, f"unsigned char mask[{self._observed_mask_size}];")
        counts = {tuple(entry["path"]): _count(entry) for entry in self.policy["inputs"]}
        place = 0
        for leaf in self.policy["mask"]:
            # Of a stack of frames, the newest has it.
            start = self._observed[tuple(leaf["path"])] + counts[tuple(leaf["path"])] - leaf["size"]
            self._call("read_mask", f"obs + {start}", leaf["size"], f"mask + {place}")
            place += leaf["size"]
        return "mask"

    def _write_past_actions(self) -> None:
        if not self._sizes["STATE"]:
            return
        size = self._buffers["taken"] = sum(map(_feature_count, self.policy["actions"]))
        place = feature = 0
        for entry in self.policy["actions"]:
            source, own, count = f"action + {place}", f"taken + {feature}", _count(entry)
            if entry["kind"] == "choices":
                offsets = np.cumsum([0, *entry["counts"][:-1]]) - entry["starts"]
                self._call("one_hot", source, count, self._table(offsets), own, sum(entry["counts"]))
            elif entry["kind"] == "bits":
                self._call("copy", source, count, own)
            else:
                self._call(
                    "to_units", source, count, self._table([entry["center"], entry["half_range"]]), own
                )
            place += count
            feature += _feature_count(entry)
        if "action" in self._state:
            self._call("copy", "taken", size, f"state + {self._state['action']}")
        if "history" in self._state:
            history = f"state + {self._state['history']}"
            self._call(
                "push",
                "taken",
                size,
                self._table(self.policy["padding"][0]),
                history,
                self.policy["state"]["history"],
            )


def _count(entry: Plain) -> int:
    """The numbers that a leaf has in `obs` or in `action`."""
    return next(
        (len(entry[name]) for name in ("mean", "offsets", "low", "counts") if name in entry),
        entry.get("size", 0),
    )


def _feature_count(entry: Plain) -> int:
    return sum(entry["counts"]) if entry["kind"] == "choices" else _count(entry)


def _literal(number: float) -> str:
    """In the fewest digits that give the same float. A compiler may warn of one that is next to 0."""
    value = np.float32(number)
    return np.format_float_scientific(value * (abs(value) >= np.finfo(np.float32).tiny), trim="0") + "f"


def identifier_of(file_stem: str) -> str:
    name = "_".join(re.findall(r"[A-Za-z0-9]+", file_stem)) or "policy"
    return f"policy_{name}" if name[0].isdigit() else name


def header_of(policy: TrainedPolicy, with_mask: bool, file_stem: str) -> Header:
    described = describe(policy, "A C header")
    # An argument goes before the mask in the observation, as in `predict`.
    return Header(described | ({"mask": "argument"} if with_mask else {}), file_stem)

"""Recurrent cells, and the encoder that unrolls one over a `History`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from reverie.compile.recurrence import unroll
from reverie.core.devices import without_autocast
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.core.records import History

MOST_UNITS = 8192
# A unit starts out keeping its value for up to so many steps (Tallec and Ollivier 2018).
LONGEST_FIRST_SPAN = 16.0


class Memory(nn.Module):
    """A recurrent cell. It is built with its number of inputs.

    A subclass sets `state_size`, and writes `forward`. Reverie unrolls it, from zeros in each episode.
    """

    state_size: int
    """The floats that it keeps for each slot."""

    def project(self, inputs: Tensor) -> Tensor:
        """What needs no state is done here, for the `[rows, inputs]` of all steps at once."""
        return inputs

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From one step's projected inputs and the `[B, state_size]` state: an output, and the next state."""
        raise NotImplementedError


class GatedMemory(Memory):
    """The weights of a cell whose second gate says how much of its state to keep."""

    def __init__(self, inputs: int, size: int, gates: int) -> None:
        super().__init__()
        if not 1 <= size <= MOST_UNITS:
            raise ReverieError(f"memory.size must be at least 1 and at most {MOST_UNITS:,}, not {size}.")
        self.size = size
        self.input_weight = nn.Parameter(torch.randn(inputs, gates * size) / math.sqrt(inputs))
        blocks = [nn.init.orthogonal_(torch.empty(size, size)) for _ in range(gates)]
        self.state_weight = nn.Parameter(torch.cat(blocks, dim=1))
        bias = torch.zeros(gates, size)
        bias[1] = torch.linspace(-math.log(LONGEST_FIRST_SPAN), math.log(LONGEST_FIRST_SPAN), size)
        self.bias = nn.Parameter(bias.flatten())

    def project(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self.bias, inputs, self.input_weight)


class GRU(GatedMemory):
    """A gated recurrent unit (Cho et al. 2014).

    `size`: Its units.
    """

    def __init__(self, inputs: int, *, size: int = 64) -> None:
        super().__init__(inputs, size, gates=3)
        self.state_size = size

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        reset, keep, candidate = inputs.chunk(3, dim=1)
        own_reset, own_keep, own_candidate = (state @ self.state_weight).chunk(3, dim=1)
        candidate = (candidate + (reset + own_reset).sigmoid() * own_candidate).tanh()
        state = candidate + (keep + own_keep).sigmoid() * (state - candidate)
        return state, state


class LSTM(GatedMemory):
    """Long short-term memory (Hochreiter and Schmidhuber 1997). Its state is its output and then its cell.

    `size`: Its units.
    """

    def __init__(self, inputs: int, *, size: int = 64) -> None:
        super().__init__(inputs, size, gates=4)
        self.state_size = 2 * size

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, cell = state.chunk(2, dim=1)
        write, keep, candidate, show = torch.addmm(inputs, output, self.state_weight).chunk(4, dim=1)
        cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        output = show.sigmoid() * cell.tanh()
        return output, torch.cat([output, cell], dim=1)


MEMORIES = {"none": None, "gru": GRU, "lstm": LSTM}


class Recurrent(nn.Module):
    """An encoder of histories. Its memory reads each step's features and the action that led to them.

    It gives those features beside the memory's output, so the present need not pass through the memory.
    """

    def __init__(self, name: str, encoder: nn.Module, features: int, choice: Part, action_size: int) -> None:
        super().__init__()
        self.name = name
        """Of its state, in a history."""
        self.encoder = encoder
        self.memory = choice.build_a(Memory, features + action_size)
        self.features = features + _count_outputs(self.memory, choice.name, features + action_size)

    def forward(self, history: Any) -> Tensor:
        if not isinstance(history, History):
            raise ReverieError(
                "An agent with memory needs each observation's history, and was given single observations. "
                "Act through `act` or `player()`, and train it with its own flow and update."
            )
        sequences, length = history.restarts.shape
        features = self.encoder(history.obs).float()
        projected = self.memory.project(torch.cat([features, history.previous_action], dim=1)).float()
        zeros = features.new_zeros(sequences, self.memory.state_size)
        columns = [projected.view(sequences, length, -1), history.restarts.unsqueeze(2)]
        if self.name in history.states:
            columns.append(history.states[self.name].view(sequences, length, -1))
        # bf16's rounding would build up from step to step.
        with without_autocast(features):
            by_step = [column.transpose(0, 1) for column in columns]
            outputs, state = unroll(self._step, zeros, by_step, list(self.memory.parameters()))
        if history.last_states is not None:
            history.last_states[self.name] = state
        joined = torch.cat([features, outputs.transpose(0, 1).flatten(0, 1)], dim=1)
        return joined if history.rows is None else joined.index_select(0, history.rows)

    def _step(
        self, state: Tensor, inputs: Tensor, restarts: Tensor, stored: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        return self.memory(inputs, torch.where(restarts, stored, state))


@torch.no_grad()
def _count_outputs(memory: Memory, name: str, inputs: int) -> int:
    size = getattr(memory, "state_size", None)
    if not isinstance(size, int) or size < 1:
        raise ReverieError(f"The memory {name} must set state_size to a whole number above 0, not {size}.")
    try:
        result = memory.eval()(memory.project(torch.zeros(2, inputs)), torch.zeros(2, size))
    except (RuntimeError, TypeError) as error:
        raise ReverieError(f"The memory {name} failed on a batch of {inputs} inputs: {error}") from error
    shapes = [
        list(getattr(each, "shape", ())) for each in (result if isinstance(result, tuple) else [result])
    ]
    if len(shapes) != 2 or len(shapes[0]) != 2 or shapes[0][0] != 2 or shapes[1] != [2, size]:
        raise ReverieError(
            f"The memory {name} must give an output of [batch, features] and a state of [batch, {size}], "
            f"but gave {shapes} for 2 rows."
        )
    return shapes[0][1]

"""Loading and resetting a game, frame for frame as ale-py does. The host presses the switches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .controls import NO_SWITCH, NOOP, RESET_SWITCH, SELECT_SWITCH
from .formulas import LIVES, MEMORY
from .machines import Machines

NOISE_SEED = 4_753_849
PROBE_DRAW = 129
FIRST_RESET_DRAW = 131
WARM_UP_FRAMES = 60


def load(machines: Machines) -> None:
    """What `loadROM` does."""
    everyone = torch.ones(machines.count, dtype=torch.bool, device=machines.device)
    machines.ram[:] = (_noise(128, machines.device) & 0xFF).to(torch.uint8)
    _switch_on(machines, everyone, torch.full_like(machines.consoles["resets"], PROBE_DRAW))
    # ale-py runs the game for a moment to find its TV format. Only the RAM outlasts that.
    machines.consoles["resistances"].clamp_(max=0)
    machines.play(everyone, NOOP, WARM_UP_FRAMES, NO_SWITCH | (machines.facts.probe_difficulty << 6))
    reset(machines, everyone)


def reset(machines: Machines, chosen: Tensor) -> None:
    """What `reset_game` does."""
    facts = machines.facts
    _switch_on(machines, chosen, FIRST_RESET_DRAW + machines.consoles["resets"])
    machines.consoles["resets"].add_(chosen)
    machines.play(chosen, NOOP, WARM_UP_FRAMES)
    _press_reset(machines, chosen)
    machines.variables[chosen] = 0
    machines.variables[chosen, LIVES] = facts.initial_lives
    machines.variables[chosen, MEMORY] = facts.initial_memory
    for step in facts.setup:
        details = {name: value for name, value in step.items() if name != "do"}
        SETUP_STEPS[step["do"]](machines, chosen, **details)
    _press_reset(machines, chosen)
    if facts.start is not None:
        machines.play(chosen, facts.start["action"], facts.start["frames"])


def _noise(count: int, device: torch.device) -> Tensor:
    """What stands for the chance state of the RAM and the timer. It is the same under every seed."""
    draws = np.random.RandomState(NOISE_SEED).randint(0, 2**32, count, dtype="uint32")
    return torch.tensor(draws.astype(np.int64), device=device)


def _switch_on(machines: Machines, chosen: Tensor, draws: Tensor) -> None:
    consoles = machines.consoles
    kept = {name: consoles[name][chosen] for name in ("ram", "resets")}
    kept["timer_value"] = 25 + _noise(int(draws.max()) + 1, machines.device)[draws[chosen]] % 75
    consoles.raw[chosen] = machines.fresh.raw
    for name, values in kept.items():
        consoles[name][chosen] = values
    machines.screens[chosen] = 0


def _press_reset(machines: Machines, chosen: Tensor) -> None:
    machines.play(chosen, NOOP, 4, RESET_SWITCH)


def _idle(machines: Machines, chosen: Tensor, frames: int) -> None:
    machines.play(chosen, NOOP, frames)


def _select(machines: Machines, chosen: Tensor, frames: int, until: dict[str, Any] | None = None) -> None:
    """Press SELECT once or, with `until`, as often as it takes for each address to hold one of its values."""

    def press(pressed: Tensor) -> None:
        machines.play(pressed, NOOP, frames, SELECT_SWITCH)
        machines.play(pressed, NOOP)

    if until is None:
        press(chosen)
        return
    while (unready := chosen & ~_holds(machines, until)).any():
        press(unready)


def _holds(machines: Machines, wanted: dict[str, list[int]]) -> Tensor:
    matches = [
        torch.isin(_byte(machines, int(address, 16)), torch.tensor(values, device=machines.device))
        for address, values in wanted.items()
    ]
    return torch.stack(matches).all(0)


def _tap(
    machines: Machines,
    chosen: Tensor,
    action: int,
    until_changed: int | None = None,
    while_bit: tuple[int, int] | None = None,
) -> None:
    """Play an action and let go: once, or until an address changes, or while a bit of an address is set."""

    def tap(tapped: Tensor) -> None:
        machines.play(tapped, action)
        machines.play(tapped, NOOP)

    if until_changed is not None:
        before = _byte(machines, until_changed)
        while (unready := chosen & (_byte(machines, until_changed) == before)).any():
            tap(unready)
    elif while_bit is not None:
        bit, address = while_bit
        while (unready := chosen & (_byte(machines, address) & (1 << bit) != 0)).any():
            tap(unready)
    else:
        tap(chosen)


def _byte(machines: Machines, address: int) -> Tensor:
    return machines.ram[:, address - 0x80].long()


SETUP_STEPS: dict[str, Any] = {"reset": _press_reset, "play": _idle, "select": _select, "tap": _tap}

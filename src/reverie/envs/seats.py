"""One agent's episodes, written into its slot."""

from collections.abc import Mapping
from typing import Any

from reverie.core.errors import ReverieError
from reverie.envs.slot_arrays import SlotArrays
from reverie.envs.step_arrays import number


class Seat:
    """An observation of None means that no decision is wanted. Rewards then wait for the next one."""

    def __init__(self, arrays: SlotArrays, slot: int) -> None:
        self.arrays = arrays
        self.slot = slot
        self.vacate()

    def vacate(self) -> None:
        """Forget any episode under way. The next observation is a first one."""
        self.playing = False
        self.deciding = False
        self._banked = 0.0
        self._cut_off = False
        self.arrays.ready[self.slot] = False

    def idle(self) -> None:
        self.deciding = False
        self.arrays.ready[self.slot] = False

    def action(self) -> Any:
        return self.arrays.action_of(self.slot) if self.deciding else None

    def show(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any]) -> bool:
        """Returns whether the episode is over. One that ends before its first decision leaves no trace."""
        if obs is None:
            return self._wait(reward, terminated, truncated)
        truncated = truncated or self._cut_off
        over = bool(terminated or truncated)
        if self.playing:
            reward = number(reward, "reward") + self._banked
            self.arrays.put_result(self.slot, obs, reward, terminated, truncated, info)
        elif not over:
            self.arrays.put_start(self.slot, obs, info)
        self.arrays.ready[self.slot] = self.playing or not over
        self.playing = self.deciding = not over
        self._banked = 0.0
        self._cut_off = False
        return over

    def _wait(self, reward: Any, terminated: Any, truncated: Any) -> bool:
        if terminated and self.playing:
            raise ReverieError("The env ended an episode with None. An ending needs its final observation.")
        self.idle()
        self._banked += number(reward, "reward")
        # A time limit may fall in a pause. The next observation is then the final one.
        self._cut_off |= bool(truncated) and self.playing
        return bool(terminated or truncated) and not self.playing

"""One connected engine: which of its agents sits in which slot, and what it is owed."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from reverie.core import masks
from reverie.envs.bridge.behaviours import Behaviour
from reverie.envs.bridge.messages import Frame, Report
from reverie.envs.bridge.server import Link
from reverie.envs.bridge.wire import Malformed, Message
from reverie.envs.seats import Seat


class Engine:
    """A frame takes up to two ticks. Endings come first, so that their slots are free for new episodes."""

    def __init__(
        self, link: Link, behaviours: dict[str, Behaviour], trained: str, seats: list[Seat], policies: dict
    ) -> None:
        self.link = link
        self.behaviours = behaviours
        self.trained = behaviours[trained]
        self.seats = seats
        self.policies = policies
        self.start_over()

    def start_over(self) -> None:
        """Abandon every episode. Its next reply is a reset."""
        self.needs_reset = True
        self._frame: Frame | None = None
        self._endings_shown = False
        self._decisions_shown = False
        self._living: dict[str, str] = {}
        """The behaviour of each agent that is in an episode."""
        self._seated: dict[str, Seat] = {}
        self._players: dict[str, Any] = {}
        # Slots are used in turn, so that all fill alike even if the engine has fewer agents than it may.
        self._free = deque(self.seats)
        for seat in self.seats:
            seat.vacate()

    def accept(self, frame: Frame) -> None:
        living = dict(self._living)
        for identity in frame.left:
            living.pop(identity, None)
        for report in [*frame.endings, *frame.decisions]:
            if living.get(report.id, report.behaviour) != report.behaviour:
                raise Malformed(f"agent {report.id} changed its behaviour within an episode")
            if report.end is None:
                living[report.id] = report.behaviour
            else:
                living.pop(report.id, None)
        for name, count in Counter(living.values()).items():
            if count > self.behaviours[name].agents:
                raise Malformed(
                    f"it has {count} agents of {name} in an episode, but declared at most "
                    f"{self.behaviours[name].agents}"
                )
        self._living = living
        self._frame = frame
        self._endings_shown = self._decisions_shown = False

    def show(self) -> None:
        """Write the frame's next tick into the seats."""
        frame = self._frame
        if frame is None:
            return
        if not self._endings_shown:
            self._endings_shown = True
            for identity in frame.left:
                self._release(identity, None)
            shown = [self._release(report.id, report) for report in frame.endings]
            if any(shown):
                return
        self._decisions_shown = True
        for report in frame.decisions:
            if report.behaviour == self.trained.name:
                if report.id not in self._seated:
                    self._seated[report.id] = self._free.popleft()
                self._seated[report.id].show(report.obs, report.reward, False, False, report.info)

    def answer(self, next_reset: Callable[[], Message]) -> Message | None:
        """The reply to the frame, once all of it has been shown."""
        frame = self._frame
        if frame is None or not self._decisions_shown:
            return None
        self._frame = None
        decided = [(report, self._decide(report)) for report in frame.decisions]
        actions = [
            {"id": report.id, **self.behaviours[report.behaviour].write_action(action)}
            for report, action in decided
            if action is not None
        ]
        ended = dict.fromkeys(report.id for report in frame.endings)
        resets = [{"id": identity, **next_reset()} for identity in ended]
        return {"type": "actions", "actions": actions, "resets": resets}

    def _release(self, identity: str, ending: Report | None) -> bool:
        """Returns whether a slot now shows a final observation."""
        self._players.pop(identity, None)
        seat = self._seated.pop(identity, None)
        if seat is None:
            return False
        self._free.append(seat)
        if ending is None:
            seat.vacate()
            return False
        terminated = ending.end == "terminated"
        return seat.show(ending.obs, ending.reward, terminated, not terminated, ending.info)

    def _decide(self, report: Report) -> Any:
        if report.behaviour == self.trained.name:
            return self._seated[report.id].action()
        if report.behaviour not in self.policies:
            return None
        if report.id not in self._players:
            self._players[report.id] = self.policies[report.behaviour].player()
        return self._players[report.id].predict(report.obs, action_mask=report.info.get(masks.KEY))

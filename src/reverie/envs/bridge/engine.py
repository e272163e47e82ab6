"""One connected engine: which of its agents has which slot, and the reply that it waits for."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from reverie.core import masks
from reverie.envs.bridge.messages import AgentStep, Behaviour, Frame
from reverie.envs.bridge.server import Link
from reverie.envs.bridge.wire import Malformed, Message
from reverie.envs.step_arrays import SlotWriter


class Engine:
    """A frame takes up to two ticks. Endings come first, so that their slots are free for new episodes."""

    def __init__(
        self,
        link: Link,
        behaviours: dict[str, Behaviour],
        trained: str,
        writers: list[SlotWriter],
        policies: dict,
    ) -> None:
        self.link = link
        self.behaviours = behaviours
        self.trained = behaviours[trained]
        self.writers = writers
        self.policies = policies
        self.start_over()

    def start_over(self) -> None:
        """Abandon every episode. Its next reply is a reset."""
        self.needs_reset = True
        self._frame: Frame | None = None
        self._endings_written = False
        self._decisions_written = False
        self._living: dict[str, str] = {}
        """The behaviour of each agent that is in an episode."""
        self._writer_of: dict[str, SlotWriter] = {}
        self._players: dict[str, Any] = {}
        # Slots are used in turn, so that all fill alike even if the engine has fewer agents than it may.
        self._free = deque(self.writers)
        for writer in self.writers:
            writer.clear()

    def accept(self, frame: Frame) -> None:
        living = dict(self._living)
        for identity in frame.left:
            living.pop(identity, None)
        for agent in [*frame.endings, *frame.decisions]:
            if living.get(agent.id, agent.behaviour) != agent.behaviour:
                raise Malformed(f"agent {agent.id} changed its behaviour within an episode")
            if agent.end is None:
                living[agent.id] = agent.behaviour
            else:
                living.pop(agent.id, None)
        for name, count in Counter(living.values()).items():
            if count > self.behaviours[name].agents:
                raise Malformed(
                    f"it has {count} agents of {name} in an episode, but declared at most "
                    f"{self.behaviours[name].agents}"
                )
        self._living = living
        self._frame = frame
        self._endings_written = self._decisions_written = False

    def write_tick(self) -> None:
        """Write the frame's next tick into the slots."""
        frame = self._frame
        if frame is None:
            return
        if not self._endings_written:
            self._endings_written = True
            for identity in frame.left:
                self._release(identity, None)
            shown = [self._release(agent.id, agent) for agent in frame.endings]
            if any(shown):
                return
        self._decisions_written = True
        for agent in frame.decisions:
            if agent.behaviour == self.trained.name:
                if agent.id not in self._writer_of:
                    self._writer_of[agent.id] = self._free.popleft()
                _write(self._writer_of[agent.id], agent)

    def answer(self, next_reset: Callable[[], Message]) -> Message | None:
        """The reply to the frame, once all of it has been shown."""
        frame = self._frame
        if frame is None or not self._decisions_written:
            return None
        self._frame = None
        decided = [(agent, self._decide(agent)) for agent in frame.decisions]
        actions = [
            {"id": agent.id, **self.behaviours[agent.behaviour].write_action(action)}
            for agent, action in decided
            if action is not None
        ]
        ended = dict.fromkeys(agent.id for agent in frame.endings)
        resets = [{"id": identity, **next_reset()} for identity in ended]
        return {"type": "actions", "actions": actions, "resets": resets}

    def _release(self, identity: str, ending: AgentStep | None) -> bool:
        """Returns whether a slot now shows a final observation."""
        self._players.pop(identity, None)
        writer = self._writer_of.pop(identity, None)
        if writer is None:
            return False
        self._free.append(writer)
        if ending is None:
            writer.clear()
            return False
        return _write(writer, ending)

    def _decide(self, agent: AgentStep) -> Any:
        if agent.behaviour == self.trained.name:
            return self._writer_of[agent.id].action()
        if agent.behaviour not in self.policies:
            return None
        if agent.id not in self._players:
            self._players[agent.id] = self.policies[agent.behaviour].player()
        return self._players[agent.id].predict(agent.obs, action_mask=agent.info.get(masks.KEY))


def _write(writer: SlotWriter, agent: AgentStep) -> bool:
    ends = (agent.end == "terminated", agent.end == "truncated")
    return writer.write(agent.obs, agent.reward, *ends, agent.info, agent.info.get(masks.KEY))

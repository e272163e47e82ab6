"""One connected engine: which of its agents has which slot, and the reply that it waits for."""

from collections import Counter, deque
from collections.abc import Callable

import torch

from reverie.core import masks, spaces
from reverie.core.protocols import Policy
from reverie.core.records import Spec
from reverie.envs.bridge.messages import AgentStep, Behaviour, Frame
from reverie.envs.bridge.server import Link
from reverie.envs.bridge.wire import Malformed, Message
from reverie.envs.opponents import Opponent
from reverie.envs.step_arrays import SlotArrays, SlotWriter


class Slots:
    """Those of one behaviour. An agent keeps its slot for an episode."""

    def __init__(self, writers: list[SlotWriter]) -> None:
        self.writers = writers
        self.clear()

    def clear(self) -> None:
        self.writer_of: dict[str, SlotWriter] = {}
        # Slots are used in turn, so that all fill alike even if the engine has fewer agents than it may.
        self._free = deque(self.writers)
        for writer in self.writers:
            writer.clear()

    def ask(self, agent: AgentStep) -> None:
        if agent.id not in self.writer_of:
            self.writer_of[agent.id] = writer = (
                self._free[0] if agent.seat is None else self.writers[agent.seat]
            )
            self._free.remove(writer)
        _write(self.writer_of[agent.id], agent)

    def release(self, identity: str, ending: AgentStep | None) -> bool:
        """Returns whether a slot now shows a final observation."""
        writer = self.writer_of.pop(identity, None)
        if writer is None:
            if ending is not None and ending.seat is not None and self.writers[ending.seat] in self._free:
                # Its game was over before its first turn.
                _write(self.writers[ending.seat], ending)
            return False
        self._free.append(writer)
        if ending is None:
            writer.clear()
            return False
        return _write(writer, ending)


class OpponentSlots(Slots):
    """Those of a behaviour that is not trained. No learner sees them."""

    def __init__(self, policy: Policy, spec: Spec) -> None:
        self._arrays = SlotArrays(spec)
        self._opponent = Opponent(policy, spec, explore=False)
        self._blank_action = spaces.blank(spec.action_space, spec.num_envs, torch.device("cpu"))
        super().__init__([SlotWriter(self._arrays, slot) for slot in range(spec.num_envs)])

    def decide(self) -> None:
        step = self._arrays.step()
        if (wanted := step.ready & ~step.last).any():
            self._arrays.put_actions(self._opponent.decide(step, wanted, self._blank_action))
        self._arrays.ready[:] = False


class Engine:
    """A frame takes up to two ticks. Endings come first, so that their slots are free for new episodes."""

    def __init__(
        self, link: Link, behaviours: dict[str, Behaviour], trained: str, slots: dict[str, Slots]
    ) -> None:
        self.link = link
        self.behaviours = behaviours
        self.trained = slots[trained]
        self.slots = slots
        """By behaviour. One that nothing drives has none."""
        self.start_over()

    def start_over(self) -> None:
        """Abandon every episode. Its next reply is a reset."""
        self.needs_reset = True
        self._frame: Frame | None = None
        self._endings_written = False
        self._decisions_written = False
        self._living: dict[str, tuple[str, int | None]] = {}
        """The behaviour and the seat of each agent that is in an episode."""
        for slots in self.slots.values():
            slots.clear()

    def accept(self, frame: Frame) -> None:
        living = dict(self._living)
        for identity in frame.left:
            living.pop(identity, None)
        for agent in [*frame.endings, *frame.decisions]:
            behaviour, seat = living.get(agent.id, (agent.behaviour, agent.seat))
            if (behaviour, seat) != (agent.behaviour, agent.seat):
                what = "seat" if behaviour == agent.behaviour else "behaviour"
                raise Malformed(f"agent {agent.id} changed its {what} within an episode")
            if agent.end is None:
                living[agent.id] = (behaviour, seat)
            else:
                living.pop(agent.id, None)
        self._check_room(list(living.values()))
        self._living = living
        self._frame = frame
        self._endings_written = self._decisions_written = False

    def _check_room(self, living: list[tuple[str, int | None]]) -> None:
        for (name, seat), count in Counter(living).items():
            if seat is not None and count > 1:
                raise Malformed(f"it has {count} agents of {name} in seat {seat}")
            if count > self.behaviours[name].agents:
                raise Malformed(
                    f"it has {count} agents of {name} in an episode, but declared at most "
                    f"{self.behaviours[name].agents}"
                )

    def write_tick(self) -> None:
        """Write the frame's next tick into the slots."""
        frame = self._frame
        if frame is None:
            return
        if not self._endings_written:
            self._endings_written = True
            for slots in self.slots.values():
                for identity in frame.left:
                    slots.release(identity, None)
            driven = [
                (self.slots[each.behaviour], each) for each in frame.endings if each.behaviour in self.slots
            ]
            shown = [slots.release(agent.id, agent) and slots is self.trained for slots, agent in driven]
            if any(shown):
                return
        self._decisions_written = True
        for agent in frame.decisions:
            if agent.behaviour in self.slots:
                self.slots[agent.behaviour].ask(agent)

    def answer(self, next_reset: Callable[[], Message]) -> Message | None:
        """The reply to the frame, once all of it has been shown."""
        frame = self._frame
        if frame is None or not self._decisions_written:
            return None
        self._frame = None
        for slots in self.slots.values():
            if isinstance(slots, OpponentSlots):
                slots.decide()
        actions = [self._action_of(agent) for agent in frame.decisions if agent.behaviour in self.slots]
        ended = dict.fromkeys(agent.id for agent in frame.endings)
        resets = [{"id": identity, **next_reset()} for identity in ended]
        return {"type": "actions", "actions": actions, "resets": resets}

    def _action_of(self, agent: AgentStep) -> Message:
        action = self.slots[agent.behaviour].writer_of[agent.id].action()
        return {"id": agent.id, **self.behaviours[agent.behaviour].write_action(action)}


def _write(writer: SlotWriter, agent: AgentStep) -> bool:
    ends = (agent.end == "terminated", agent.end == "truncated")
    reward = agent.reward if writer.in_episode or agent.end is not None else 0.0
    return writer.write(agent.obs, reward, *ends, agent.info, agent.info.get(masks.KEY))

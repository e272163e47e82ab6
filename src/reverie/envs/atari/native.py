"""Atari games on Reverie's own emulator."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from reverie.core.errors import ReverieError
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.envs.atari.emulator import jobs
from reverie.envs.atari.emulator.controls import FIRE
from reverie.envs.atari.emulator.game import game_record
from reverie.envs.atari.emulator.machines import Machines
from reverie.envs.atari.emulator.memory import Records
from reverie.envs.atari.emulator.palette import RGB
from reverie.envs.atari.emulator.records import CONSOLE, SCRATCH, SETTINGS, SLOT
from reverie.envs.atari.games import FRAME_SKIP, SIDE, AtariProtocol
from reverie.envs.atari.hardware import CPU, check_room, check_state, facts_of, open_backend, rom_of
from reverie.envs.atari.starts import starts_of
from reverie.envs.gym_wrappers import SingleSlot

RAM_SIZE = 128


class NativeEnv:
    """The whole step, resets included, is one kernel. Episodes are whole games, and rewards are raw."""

    def __init__(
        self, game: str, protocol: AtariProtocol, num_envs: int, device: torch.device, frame_stack: int
    ) -> None:
        self.game = game
        facts = facts_of(game)
        actions = facts.all_actions if protocol.full_action_space else facts.actions
        shows_ram = protocol.obs_type == "ram"
        frame = (RAM_SIZE,) if shows_ram else (SIDE, SIDE)
        shape = frame if shows_ram and frame_stack == 1 else (frame_stack, *frame)
        self.spec = Spec(
            observation_space=Box(0, 255, shape, np.uint8),
            action_space=Discrete(len(actions)),
            num_envs=num_envs,
            device=device,
            frame_stack=frame_stack,
            frame_padding="zero",
            max_episode_steps=-(-protocol.max_frames // FRAME_SKIP),
        )
        own_scratch = SCRATCH.itemsize * (device.type == "cuda")
        check_room(num_envs, CONSOLE.itemsize + own_scratch + 2 * int(np.prod(shape)), device)
        self.can_be_captured = self.never_idles = device.type == "cuda"
        self._action_count = len(actions)
        self._backend = open_backend(device, protocol.threads, protocol.consoles_per_block)
        self.consoles = Records.zeros(num_envs, CONSOLE, device)
        self.slots = Records.zeros(num_envs, SLOT, device)
        self._ended = self.slots["ended"]
        self._ended.fill_(1)
        self._stacks = torch.zeros(
            num_envs, frame_stack, int(np.prod(frame)), dtype=torch.uint8, device=device
        )
        settings = _settings(protocol, actions)
        fires = protocol.fire_reset and FIRE in actions
        starts = starts_of(game, int(settings["delays"][0]), fires, shows_ram, device)
        memory: list[Records | Tensor] = [
            Records.of(game_record(facts, rom_of(game), grey=True), device),
            Records.of(settings, device),
            Records(starts["consoles"].to(device), CONSOLE),
            starts["views"].to(device),
            self.consoles,
            self.slots,
            self._stacks,
            Records.zeros(self._backend.workers(num_envs), SCRATCH, device),
        ]
        self._memory = tuple(self._backend.share(each) for each in memory)

    def reset(self, seed: int) -> Step:
        seeds = torch.tensor([child_seed(seed, slot) for slot in range(self.spec.num_envs)])
        self.slots["random"].copy_(seeds << 16)
        self.slots["episodes"].zero_()
        self._ended.fill_(1)
        return self.step(torch.zeros_like(self._ended))

    def step(self, action: Tensor) -> Step:
        count = self.spec.num_envs
        backend = self._backend
        obs = backend.empty((count, *(self.spec.observation_space.shape or ())), np.uint8)
        numbers = backend.empty((2, count), np.float32)
        flags = backend.empty((3, count), np.bool_)
        traffic = map(backend.share, (self._checked(action), obs.view(self._stacks.shape), numbers, flags))
        backend.launch(jobs.step, count, (*self._memory, *traffic))
        reward, cont = numbers.unbind()
        first, last, ready = flags.unbind()
        return Step(obs=obs, reward=reward, cont=cont, first=first, last=last, ready=ready)

    def close(self) -> None:
        """There is nothing to release."""

    def state_dict(self) -> State:
        return {
            "game": self.game,
            "consoles": self.consoles.by_name(),
            "slots": self.slots.by_name(),
            "stacks": self._stacks.clone(),
        }

    def load_state_dict(self, state: State) -> None:
        if (state["game"], state["stacks"].shape) != (self.game, self._stacks.shape):
            raise ReverieError(
                f"That state is of {state['game']} with stacks of {[*state['stacks'].shape]}, "
                f"and this env is of {self.game} with {[*self._stacks.shape]}."
            )
        check_state(self.consoles, state["consoles"])
        check_state(self.slots, state["slots"])
        self.consoles.assign(state["consoles"])
        self.slots.assign(state["slots"])
        self._stacks.copy_(state["stacks"])

    def _checked(self, action: Tensor) -> Tensor:
        """On a GPU a look at the values would stall the stream, so there the kernel clamps them."""
        if action.numel() != self.spec.num_envs:
            raise ReverieError(f"The env has {self.spec.num_envs} slots, but got {action.numel()} actions.")
        action = action.to(self.spec.device, torch.int64).reshape(-1).contiguous()
        if self.spec.device == CPU:
            # A slot that has ended takes no action, so what it is sent may lie outside the space.
            taken = action.numpy()[self._ended.numpy() == 0]
            for wrong in taken[taken.view(np.uint64) >= self._action_count]:
                raise ReverieError(f"This game's actions go from 0 to {self._action_count - 1}, not {wrong}.")
        return action


def _settings(protocol: AtariProtocol, actions: list[int]) -> np.ndarray:
    settings = np.zeros(1, SETTINGS)
    settings["actions"][0, : len(actions)] = actions
    settings["action_count"] = len(actions)
    settings["stickiness"] = round(protocol.sticky * 2**24)
    settings["life_loss"] = protocol.life_loss
    settings["max_frames"] = protocol.max_frames
    settings["shows_ram"] = protocol.obs_type == "ram"
    settings["delays"] = max(protocol.noop_max, 1)
    return settings


class RenderedNativeGame(SingleSlot):
    """One game that gives single frames, and renders in colour."""

    def __init__(self, game: str, protocol: AtariProtocol, stacked: bool) -> None:
        super().__init__(NativeEnv(game, protocol, 1, CPU, 1))
        self.camera = Machines(facts_of(game), rom_of(game), 1, CPU, open_backend(CPU))
        if stacked and protocol.obs_type != "ram":
            self.observation_space = Box(0, 255, (SIDE, SIDE), np.uint8)

    def render(self) -> Any:
        """The env draws in grey, so a copy of its console plays on in colour. Some objects flicker."""
        self.camera.consoles.raw[:] = self.env.consoles.raw
        self.camera.play(torch.ones(1, dtype=torch.bool), self.env.slots["held_action"], frames=2)
        return RGB[self.camera.screens[0].numpy()].max(0).repeat(2, axis=0).repeat(2, axis=1)

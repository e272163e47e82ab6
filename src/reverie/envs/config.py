"""The options with which any env is opened."""

from typing import Any, Literal

import torch

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.envs.opponents import AUTO, OpponentOption


class EnvConfig(Options):
    num_envs: int | None = option(
        None, "Slots that step together; the agent has a default.", low=1, high=2**20
    )
    device: str = option("auto", "cpu, cuda[:n], mps, npu, or auto: a GPU if it will be faster.")
    frame_stack: int = option(
        1, "Observations shown at once, on a new first axis; a suite may have its own.", low=1, high=256
    )
    action_history: int = option(0, "Latest actions that are shown beside the observation.", low=0, high=256)
    max_episode_steps: int | None = option(
        None, "Truncate episodes here, in place of the env's limit.", low=1
    )
    log_info: tuple[str, ...] = option((), "Keys of the env's info to log for each episode, such as success.")
    action_masks: bool = option(True, "Obey info['action_mask'], if the env gives it.")
    opponent: Any = OpponentOption(
        None, "Who plays the other seats: random, a run, a policy file, a function or, in training, league."
    )
    agent_ids: bool = option(False, "Tell a shared policy which of the env's agents it is.")
    central_state: bool = option(
        False, "Add the env's state(), or else all agents' observations. critic=central sets it."
    )
    live: bool = option(False, "The env is real hardware: open it once, and never replay or probe it.")
    workers: int = option(0, "Processes among which the copies of the env are divided.", low=0, high=1024)
    wait: Literal["all", "any"] = option("all", "A step waits for all workers, or for any slot to be ready.")
    worker_timeout: float | None = option(120.0, "Seconds before a silent worker counts as hung.", above=0)
    worker_restarts: int = option(3, "How often each worker may die or hang before the run ends.", low=0)
    env_kwargs: dict[str, Any] = option({}, "The env's own options: --env-kwargs.NAME VALUE.")

    def __init__(self, **given: Any) -> None:
        if isinstance(given.get("device"), torch.device):
            given["device"] = str(given["device"])
        if "env_kwargs" in given and given["env_kwargs"] is None:
            del given["env_kwargs"]
        super().__init__(**given)

    def check(self) -> None:
        if self.opponent == AUTO:
            raise ReverieError("opponent is random, league, a run, a policy file or a function; not auto.")
        if self.wait == "any" and not self.workers:
            raise ReverieError("wait='any' needs workers: envs in one process cannot help waiting in turn.")

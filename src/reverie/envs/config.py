"""The options with which any env is opened."""

from typing import Any, Literal

import torch

from reverie.core.errors import ReverieError
from reverie.core.options import Options, TableOption, option
from reverie.core.records import Spec
from reverie.envs.opponents import AUTO, OpponentOption
from reverie.envs.reset_options import ResetOptionsOption

SUM = ":sum"
USUAL_COST_KEY = "cost"


class ActionBounds(Options):
    low: tuple[float, ...] = option((), "The least of each number of the action, or of all.")
    high: tuple[float, ...] = option((), "Likewise the most.")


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
    log_info: tuple[str, ...] = option(
        (), "Keys of info to log for each episode: the last value, as of success, or as KEY:sum the sum."
    )
    cost_key: str | None = option(
        None, "The key of info whose sum is an episode's cost; by default cost, if there is a cost_limit."
    )
    reset_options: Any = ResetOptionsOption(
        {}, "Passed to each reset: a value, a schedule, or a range such as uniform:0.8:1.2."
    )
    action_bounds: ActionBounds = TableOption(  # type: ignore[assignment]
        {}, "Its low and high: narrower bounds for Box actions than the env's own."
    )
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

    @property
    def info_spec(self) -> dict[str, Any]:
        """The fields of a `Spec` that say which infos are kept, and how."""
        summed = [name.removesuffix(SUM) for name in self.log_info if name.endswith(SUM)]
        cost_key = self.cost_key or (USUAL_COST_KEY if USUAL_COST_KEY in summed else None)
        summed += [cost_key] if cost_key else []
        keys = [name.removesuffix(SUM) for name in self.log_info] + summed
        return {
            "info_keys": tuple(dict.fromkeys(keys)),
            "summed_keys": tuple(dict.fromkeys(summed)),
            "cost_key": cost_key,
        }

    def check(self) -> None:
        if self.opponent == AUTO:
            raise ReverieError("opponent is random, league, a run, a policy file or a function; not auto.")
        if self.wait == "any" and not self.workers:
            raise ReverieError("wait='any' needs workers: envs in one process cannot help waiting in turn.")


def info_options(spec: Spec) -> dict[str, Any]:
    """The way back from `info_spec`."""
    log_info = [key + SUM * (key in spec.summed_keys) for key in spec.info_keys]
    return {"log_info": log_info, "cost_key": spec.cost_key}

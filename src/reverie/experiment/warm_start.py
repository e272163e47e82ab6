"""What a new run is given before its first step: stored weights, and recorded experience."""

from typing import Any

from reverie.agents.mpc import MPC
from reverie.core.errors import ReverieError, warn
from reverie.core.seeding import child_seed, forked
from reverie.experiment.demos import read_demos
from reverie.experiment.run_config import RunConfig
from reverie.experiment.transfer import start_from
from reverie.flows.base import Flow
from reverie.monitor.logger import Logger


def warm_start(flow: Flow, config: RunConfig, settings: dict[str, Any], logger: Logger) -> None:
    name = settings["agent"]
    if config.demos is None and flow.is_offline:
        raise ReverieError(f"{name} learns from recorded steps. Name a dataset, a run or arrays as demos.")
    if config.demos is not None and not flow.takes_demos:
        raise ReverieError(
            f"{name} learns only from its own fresh steps, so it takes no demos. "
            "Clone them with bc, and start from that run with init_from."
        )
    if config.record and flow.is_offline:
        raise ReverieError(f"{name} takes no real step, so there is nothing to record.")
    if config.init_from is not None:
        transfer = start_from(config.init_from, config.init_parts, flow.agent, settings)
        flow.starts_trained = ("model" if isinstance(flow.agent, MPC) else "policy") in transfer.loaded
        say = warn if transfer.has_mismatch else logger.say
        say(f"Loaded from {config.init_from}: {', '.join(transfer.loaded)}.{transfer.reasons}")
    if config.demos is not None:
        trajectories, source = read_demos(config.demos, flow.env.spec, outcomes=not flow.is_offline)
        with forked(flow.env.spec.device, child_seed(config.seed, "demos")):
            flow.take_demos(trajectories)
        logger.say(f"Took {flow.demo_steps:,} steps in {len(trajectories):,} episodes from {source}")

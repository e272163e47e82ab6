"""One run, from its parts to its folder."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reverie.agents import AGENTS
from reverie.agents.anchor import Anchor
from reverie.agents.base import Agent, OffPolicyConfig, OnPolicyConfig
from reverie.agents.impala import ActorsConfig
from reverie.agents.memory import acting_spec
from reverie.agents.mpc import MPC
from reverie.agents.team import Team
from reverie.core import devices, notebook
from reverie.core.errors import ReverieError, warn
from reverie.core.imports import name_of
from reverie.core.parts import Part
from reverie.core.process_settings import in_float32
from reverie.core.protocols import Env
from reverie.core.seeding import child_seed, forked
from reverie.core.space_format import check_fit
from reverie.envs.config import EnvConfig, info_options
from reverie.envs.wrappers import layer_with
from reverie.experiment import config_file, tensor_file
from reverie.experiment.demos import Demos
from reverie.experiment.events import Callback
from reverie.experiment.folder import RunFolder
from reverie.experiment.league import League
from reverie.experiment.policy import TrainedPolicy
from reverie.experiment.policy_file import restore_policy
from reverie.experiment.resuming import check_same_run, is_finished, load_checkpoint
from reverie.experiment.run_config import MACHINE_SETTINGS, UNRECORDED, RunConfig
from reverie.experiment.run_state import RunState
from reverie.experiment.runner import Runner
from reverie.experiment.transfer import start_from
from reverie.flows import FLOWS
from reverie.flows.base import Flow
from reverie.flows.demos import TakesDemos
from reverie.flows.distributed import Distributed
from reverie.flows.offline import Offline
from reverie.flows.offline_model import offline_flow_for
from reverie.flows.team import TeamFlow
from reverie.monitor.logger import Logger
from reverie.monitor.trackers import Trackers
from reverie.nets.multiplier import Multiplier
from reverie.storage.datasets import check_destination

# Below this many weights, a second thread costs more in hand-overs than it saves.
SMALL_AGENT = 100_000


@dataclass
class Run:
    """A run's folder, its final policy, and what its summary.json holds."""

    path: Path
    policy: TrainedPolicy
    summary: dict[str, Any]

    def _repr_html_(self) -> str:
        summary = self.summary
        cells = {"Agent": summary["agent"], "Env": summary["env"], "Status": summary["status"]}
        cells |= {"Steps": f"{summary['steps']:,}", "Seconds": f"{summary['seconds']:,.1f}"}
        numbers = {
            "Return": summary["eval_return"],
            "Cost": summary.get("eval_cost"),
            "Estimated return, discounted": summary.get("estimate", {}).get("estimated_return"),
        }
        cells |= {name: f"{value:,.5g}" for name, value in numbers.items() if value is not None}
        cells["Folder"] = str(self.path)
        return notebook.table([cells, cells.values()]) + notebook.embedded(RunFolder(self.path).curve)


@dataclass(frozen=True)
class Origin:
    """What `train` and `resume` know of a run, and its built parts do not."""

    logger: Logger
    """It has what was said while the parts were built."""
    names: dict[str, Any]
    """The settings that say how to build the envs and the flow again."""
    may_differ: tuple[str, ...]
    """The settings in which a run that is found in `out` may differ from this one."""
    stored: Mapping[str, Any] | None = None
    """Those of the run that is resumed, whose parts keep their names."""
    demos: Demos | None = None

    def amend(self, described: dict[str, Any]) -> dict[str, Any]:
        settings = described | self.names
        if self.stored is None:
            return settings
        changeable = {name.partition(".")[0] for name in self.may_differ}
        return dict(self.stored) | {name: value for name, value in settings.items() if name in changeable}


class Experiment:
    """Trains `agent` in `env` and keeps the records. `run()` closes both envs, however it ends.

    The options are those of a run: `steps`, `seed`, `out`, `eval_every` and so on. Without an
    `eval_env`, scores come from the last training episodes.
    """

    def __init__(
        self,
        env: Env,
        agent: Agent,
        flow: Any = "auto",
        *,
        eval_env: Env | None = None,
        callbacks: Sequence[Callback] = (),
        _origin: Origin | None = None,
        **options: Any,
    ) -> None:
        _check_parts(env, agent, eval_env)
        self.env = env
        self.agent = agent
        self.eval_env = eval_env
        self.callbacks = check_callbacks(callbacks)
        self.config = RunConfig(**options).completed(agent.default_steps, _has_multiplier(agent))
        read_before = None if _origin is None else _origin.demos
        self.demos = read_before or Demos(self.config.demos, self.config.columns)
        if self.config.train_between == "episodes" and env.spec.num_envs > 1:
            raise ReverieError(
                f"train_between='episodes' needs one slot, not {env.spec.num_envs}: "
                "the others would be in mid-episode whenever one ends."
            )
        self.flow = flow if isinstance(flow, Flow) else make_flow(flow, env, agent)
        if self.flow.env is not env or self.flow.agent is not agent:
            raise ReverieError("The flow was built on another env or agent than the experiment's.")
        if (self.config.policies != "shared" or env.spec.kinds) and not isinstance(agent, Team):
            raise ReverieError(
                "An Experiment has one agent. For separate policies or unequal spaces, use train."
            )
        versus = layer_with(env, "matchmaker")
        if versus is not None and versus.matchmaker is None:
            versus.matchmaker = League(agent, versus.seated_spec, self.config, self.flow.status)
            self.flow.attached_hooks.set("league", versus.matchmaker)
        self.threads = _choose_threads(self.config.threads, agent)
        self.trackers = Trackers(self.config.log_to)
        self.logger = Logger(self.config.quiet) if _origin is None else _origin.logger
        described = self._describe(type(flow) if isinstance(flow, Flow) else flow)
        self.settings = described if _origin is None else _origin.amend(described)
        """What `config.toml` will hold."""
        self._may_differ = MACHINE_SETTINGS + (() if _origin is None else _origin.may_differ)
        self._has_run = False

    def run(self) -> Run:
        """Train until a limit is reached. It can be called once."""
        if self._has_run:
            raise ReverieError("An experiment runs once. To go on with it, use resume or resume_if_exists.")
        self._has_run = True
        device = self.env.spec.device
        with ExitStack() as stack:
            open_envs = stack.enter_context(ExitStack())
            if self.eval_env is not None:
                open_envs.callback(self.eval_env.close)
            open_envs.callback(self.flow.close)
            stack.callback(self.flow.graphs.release)
            stack.enter_context(in_float32())
            stack.enter_context(devices.refusing_overflow())
            stack.enter_context(self.logger.catching_warnings())
            stack.enter_context(devices.using_threads(self.threads))
            check_out(self.config)
            # Before the folder is made, so that what is refused leaves nothing behind.
            if self.config.out is None or not RunFolder(self.config.out).checkpoint_files():
                self._warm_start()
            elif isinstance(self.flow, Offline) and self.flow.needs_rewards:
                self._take_demos(self.flow)
            folder = self._claim_folder(stack)
            load = None
            if folder.holds_run:
                check_same_run(folder, self.settings, self._may_differ)
                if is_finished(folder, self.settings):
                    return self._finished_run(folder)
                load = partial(load_checkpoint, folder, self.settings, self._may_differ, self.config)
            stack.enter_context(forked(device))
            stack.enter_context(devices.allowing_tf32(device, False))
            devices.keep_freed_memory()
            state = RunState(self.flow, self.eval_env, self.config, self.settings, folder)
            summary = Runner(state, self.callbacks, self.trackers, self.logger).run(load, open_envs.close)
        return Run(folder.path, TrainedPolicy(self.agent, self.settings, file=folder.policy), summary)

    def _finished_run(self, folder: RunFolder) -> Run:
        self.logger.say(f"{folder.path} is already finished. Resume it with more steps to go on.")
        restore_policy(self.agent, tensor_file.load(folder.policy, "policy"), folder.policy)
        return Run(
            folder.path, TrainedPolicy(self.agent, self.settings, file=folder.policy), folder.read_summary()
        )

    def _describe(self, flow: Any) -> dict[str, Any]:
        spec = self.env.spec
        flow_part = Part.choose("flow", FLOWS, flow, "auto")
        env_config = EnvConfig(
            num_envs=spec.num_envs,
            frame_stack=spec.frame_stack,
            action_history=spec.action_history,
            **info_options(spec),
        )
        run = self.config.replace(threads=self.threads).plain_values()
        settings = {
            "agent": Part.choose("agent", AGENTS, type(self.agent)).name,
            "env": name_of(self.env),
            "eval_env": "none" if self.eval_env is None else name_of(self.eval_env),
            "preset": "none",
            **{name: value for name, value in run.items() if name not in UNRECORDED},
            **env_config.replace(device=spec.device).record(),
            "flow": {"name": flow_part.name, **flow_part.options},
            # A team's options are those of its members, which `train` names.
            **({} if isinstance(self.agent, Team) else self.agent.config.record()),
        }
        return dict(config_file.storable(settings))

    def _claim_folder(self, stack: ExitStack) -> RunFolder:
        if self.config.out is None:
            folder = RunFolder.create_unnamed(self.settings["agent"], self.settings["env"])
        else:
            folder = RunFolder(self.config.out)
        stack.enter_context(folder.locked())
        # Again, as another process may have had the lock in between.
        if not (self.config.resume_if_exists and folder.holds_run):
            folder.check_empty()
        return folder

    def _warm_start(self) -> None:
        """Give a new run stored weights and recorded experience, before its first step."""
        flow, config, name = self.flow, self.config, self.settings["agent"]
        if config.demos is None and flow.is_offline:
            raise ReverieError(
                f"{name} learns from recorded steps. Name a dataset, a run or arrays as demos."
            )
        if config.demos is not None and not isinstance(flow, TakesDemos):
            raise ReverieError(
                f"{name} learns only from its own fresh steps, so it takes no demos. "
                "Clone them with bc, and start from that run with init_from."
            )
        if config.record and flow.is_offline:
            raise ReverieError(f"{name} takes no real step, so there is nothing to record.")
        if config.init_from is not None:
            if isinstance(flow, TeamFlow):
                for member in flow.members:
                    self._take_weights(member.flow, member.name)
            else:
                self._take_weights(flow, None)
        if config.demos is not None and isinstance(flow, TakesDemos):
            self._take_demos(flow)

    def _take_demos(self, flow: TakesDemos) -> None:
        spec = self.env.spec
        trajectories = self.demos.read(spec, outcomes=not isinstance(flow, Offline) or flow.needs_rewards)
        with forked(spec.device, child_seed(self.config.seed, "demos")):
            flow.take_demos(trajectories)
        self.logger.say(self.demos.describe(trajectories))

    def _take_weights(self, flow: Flow, role: str | None) -> None:
        config, agent = self.config, flow.agent
        settings = self.settings if role is None else self.settings | agent.config.record()
        transfer = start_from(
            config.init_from, config.init_parts, agent, settings, role, vec_normalize=config.vec_normalize
        )
        if (warmup := flow.attached_hooks.get("warmup")) is not None:
            # A planner that has learned no cost yet could not keep its limit.
            can_plan = isinstance(agent, MPC) and (agent.budget is None or bool(agent.budget.episode_steps))
            warmup.starts_trained = "policy" in transfer.loaded or (can_plan and "model" in transfer.loaded)
        for module in agent.modules():
            if isinstance(module, Anchor) and "policy" in transfer.loaded:
                module.set_here()
        say = warn if transfer.has_mismatch else self.logger.say
        whose = "" if role is None else f" for {role}"
        say(f"Loaded from {config.init_from}{whose}: {', '.join(transfer.loaded)}.{transfer.reasons}")


def make_flow(choice: Any, env: Env, agent: Agent, open_env: Callable[[], Env] | None = None) -> Flow:
    """The chosen flow; with `auto`, the one that the agent asks for. `open_env` is for its actors."""
    part = Part.choose("flow", FLOWS, choice, "auto")
    if part.source is None:
        part = Part.choose("flow", FLOWS, {"name": _usual_flow(agent), **part.options})
    if part.source is Offline:
        part = replace(part, source=offline_flow_for(agent))
    takes_actors = inspect.isclass(part.source) and issubclass(part.source, Distributed)
    if _has_actors(agent.unwrapped) and not takes_actors:
        raise ReverieError(f"The flow {part.name} collects in this process. Set actors=0.")
    with in_float32():
        return part.build_a(Flow, env, agent, open_env) if takes_actors else part.build_a(Flow, env, agent)


def _has_multiplier(agent: Agent) -> bool:
    """Its policy swings around the limit as it learns, so several are scored."""
    return isinstance(getattr(agent, "multiplier", None), Multiplier)


def _has_actors(agent: Agent) -> bool:
    return isinstance(agent.config, ActorsConfig) and agent.config.actors > 0


def _usual_flow(agent: Agent) -> Any:
    # From the class, where a function stays unbound, unless the agent's settings decide.
    flow = agent.flow if isinstance(type(agent).flow, property) else type(agent).flow
    if flow is not None:
        return flow
    if _has_actors(agent):
        return "distributed"
    if isinstance(agent.config, OnPolicyConfig | OffPolicyConfig):
        return "on-policy" if isinstance(agent.config, OnPolicyConfig) else "off-policy"
    raise ReverieError(
        f"{type(agent).__name__} has no flow. Derive its Config from OnPolicyConfig or OffPolicyConfig, "
        "or pass flow=."
    )


def check_out(config: RunConfig) -> None:
    """Refuse a folder that is taken. It needs no env, so a robot is not woken for nothing."""
    resuming = config.resume_if_exists and RunFolder(config.out or "").holds_run
    if config.record:
        check_destination(None if config.record is True else Path(config.record), append=resuming)
    if config.out is None:
        return
    folder = RunFolder(config.out)
    folder.check_unlocked()
    if not resuming:
        folder.check_empty()


def check_callbacks(callbacks: Any) -> list[Callback]:
    if callbacks is None:
        return []
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    if not all(map(callable, listed)):
        raise ReverieError(f"callbacks must be a list of functions that take an event, not {callbacks!r}.")
    return listed


def _check_parts(env: Any, agent: Any, eval_env: Any) -> None:
    if not isinstance(agent, Agent):
        raise ReverieError(f"Experiment takes a built agent, such as make_agent gives, not {agent!r}.")
    for name, each in {"env": env, "eval_env": env if eval_env is None else eval_env}.items():
        if not isinstance(each, Env) or not hasattr(each.spec, "num_envs"):
            raise ReverieError(f"Experiment takes a reverie.Env as {name}. Wrap yours with make_env.")
        check_fit(agent.spec if name == "env" else acting_spec(agent), each.spec, f"the {name}")
    if eval_env is env:
        raise ReverieError("eval_env must not be the training env, whose episodes an evaluation would cut.")
    if agent.spec.num_envs != env.spec.num_envs:
        raise ReverieError(f"The agent was built for {agent.spec.num_envs} slots, not {env.spec.num_envs}.")


def count_weights(agent: Agent) -> int:
    return sum(weight.numel() for weight in agent.parameters() if weight.requires_grad)


def _choose_threads(asked: int | None, agent: Agent) -> int:
    cores = devices.usable_cores()
    if asked is None:
        # PyTorch's own number counts physical cores, and obeys OMP_NUM_THREADS.
        return 1 if count_weights(agent) < SMALL_AGENT else min(cores, torch.get_num_threads())
    if asked > cores:
        warn(f"threads is {asked}, but this process may use only {cores} cores, so it takes {cores}.")
    return min(asked, cores)

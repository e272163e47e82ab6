"""`policy.safetensors`: weights, normalisers, and the description that it takes to act."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from reverie.agents.base import Agent
from reverie.agents.team import Team
from reverie.core import masks
from reverie.core.devices import has_bf16, resolve_device
from reverie.core.errors import NonFiniteError, ReverieError, unknown
from reverie.core.imports import is_built_in, name_of, permitting_only
from reverie.core.options import as_table, nest
from reverie.core.protocols import State
from reverie.core.sharing import shareable
from reverie.core.space_format import describe_spec, rebuild_spec
from reverie.core.state import check_taken, refusing_unknown_keys
from reverie.core.tree import find_non_finite
from reverie.experiment import tensor_file
from reverie.experiment.config_file import flatten, storable
from reverie.experiment.folder import RunFolder
from reverie.experiment.policy import TrainedPolicy
from reverie.experiment.recipe import choose_agent, make_agent, merge
from reverie.experiment.stored_names import supply
from reverie.hub.entries import BEST, fetch_policy, is_address, is_from_hub
from reverie.nets.policy_state import load_policy_state_dict, policy_state_dict, roles_of


def check_weights(agent: Agent, steps: int) -> None:
    """Broken weights must never take the place of a good checkpoint."""
    weights = {name: weight.detach() for name, weight in agent.named_parameters()}
    if fault := find_non_finite(weights, ""):
        raise NonFiniteError(
            f"An update left {fault[2]} in the weights {fault[0]} by step {steps:,}. Lower lr."
        )


def save_policy(path: Path, agent: Agent, settings: dict[str, Any], steps: int) -> None:
    check_weights(agent, steps)
    tensor_file.save(path, "policy", policy_state(agent, shareable(settings), steps))


def policy_state(agent: Agent, settings: dict[str, Any], steps: int) -> State:
    if isinstance(agent, Team):
        members = {
            role: policy_state(each, settings | shareable(storable(each.config.record())), steps)
            for role, each in agent.members.items()
        }
        return {"settings": settings, "spec": describe_spec(agent.spec), "steps": steps, "members": members}
    return {
        "settings": settings,
        "agent_options": list(agent.config.fields),
        "training_parts": list(agent.training_parts),
        "spec": describe_spec(agent.spec),
        "steps": steps,
        "roles": roles_of(agent),
        "weights": policy_state_dict(agent),
    }


def restore_policy(agent: Agent, state: State, file: Path) -> None:
    """Give `agent` the weights in `state`, which was read from `file`."""
    if isinstance(agent, Team):
        for role, member in agent.members.items():
            restore_policy(member, state["members"][role], file)
        return
    with fitting(file), refusing_unknown_keys(file):
        load_policy_state_dict(agent, state["weights"])
        restored = policy_state(agent, state["settings"], state["steps"])
        restored["roles"] = state["roles"]
        if not is_built_in(type(agent)):
            # It may build some of its stateful attributes only when it learns, and act without them.
            restored["weights"] = state["weights"]
        check_taken(state, restored)


def best_of(path: str | Path) -> str | Path:
    """The name of the best policy of a run folder, or of a hub's entry."""
    return f"{str(path).rstrip('/')}/{BEST}" if is_address(path) else RunFolder(path).best


def find_policy(path: str | Path) -> Path:
    """The file itself, the latest policy of a run folder, or that of a hub's entry."""
    # A `Run` stands for its folder.
    path = getattr(path, "path", path)
    if is_address(path):
        return fetch_policy(str(path))
    folder = RunFolder(path)
    # Stable-Baselines3 adds the ending itself.
    if not folder.path.exists() and (zipped := Path(f"{folder.path}.zip")).is_file():
        return zipped
    if not folder.path.exists():
        raise ReverieError(f"There is no run folder or policy file at {folder.path}.")
    if folder.path.is_dir() and not folder.policy.is_file():
        folder.refuse_several_runs()
        cause = "it is not a run folder"
        if folder.holds_run:
            cause = "its run has not saved one yet, or it is damaged"
        raise ReverieError(f"{folder.path} has no {folder.policy.name}: {cause}.")
    return folder.policy if folder.path.is_dir() else folder.path


def load_policy(path: str | Path) -> TrainedPolicy:
    file = find_policy(path)
    return build_policy(file, tensor_file.load(file, "policy"), {})


def build_policy(
    file: Path,
    state: State,
    parts: dict[str, Any],
    *,
    device: Any = "cpu",
    may_import: bool = False,
    also: tuple[str, ...] = (),
) -> TrainedPolicy:
    """From the `state` that `file` holds. `also` names parts that are wanted, though it acts without them."""
    if "members" in state:
        options: Any = {"device": device, "may_import": may_import, "also": also}
        members = {
            role: build_policy(file, own, parts, **options).agent for role, own in state["members"].items()
        }
        with refusing_unknown_keys(file):
            team = Team(rebuild_spec(state["spec"], device=resolve_device(device)), members)
        return TrainedPolicy(team, state["settings"], from_hub=is_from_hub(file), file=file)
    may_import = may_import and not is_from_hub(file)
    settings = state["settings"]
    stored = {name: settings[name] for name in ["agent", *state["agent_options"]]}
    needed = _without(stored, set(state["training_parts"]) - set(also))
    unused = dict(parts)
    options, imports = supply(needed, unused, may_import=may_import)
    for name in imports:
        print(f"Importing {name}, which {file} names.")
    with refusing_unknown_keys(file):
        spec = rebuild_spec(state["spec"], device=resolve_device(device))
    # A file that Reverie did not write may name a part in a form that `supply` does not look for.
    with nullcontext() if may_import else permitting_only(_names_in(parts)):
        kind = choose_agent(options.pop("agent")).source
        acting = {
            name: unused.pop(name) for name in list(unused) if name.split(".")[0] in kind.acting_options
        }
        options = merge(options, nest(acting))
        _refuse_changes(unused, needed, settings)
        if options.get("precision") == "bf16" and not has_bf16(spec.device):
            # It only acts, which is in fp32 anyway.
            options["precision"] = "fp32"
        agent = make_agent(kind, spec, **options)
    restore_policy(agent, state, file)
    policy = TrainedPolicy(agent, settings, from_hub=is_from_hub(file), file=file)
    policy._run_had_masks = _checkpoint_has_masks(file)
    return policy


def _checkpoint_has_masks(file: Path) -> bool:
    """The first release's policies do not say whether they obeyed masks, but their run's checkpoint does."""
    folder = RunFolder(file.parent)
    if file not in (folder.policy, folder.best):
        return False
    for checkpoint in reversed(folder.checkpoint_files()):
        with suppress(SafetensorError, OSError), safe_open(checkpoint, framework="pt") as opened:
            return f"flow/collector/step/info/{masks.KEY}" in opened.offset_keys()
    return False


def _refuse_changes(given: dict[str, Any], needed: dict[str, Any], settings: dict[str, Any]) -> None:
    for name in given:
        if name not in settings:
            raise unknown("part", name, needed)
        if name in needed:
            raise ReverieError(
                f"{name}= cannot be changed on loading: the policy was trained with {needed[name]}."
            )


def _names_in(parts: dict[str, Any]) -> list[str]:
    tables = {kind: as_table(part) for kind, part in parts.items()}
    return [name_of(value) for value in flatten(tables).values()]


def _without(value: Any, parts: set[str]) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without(item, parts) for name, item in value.items() if name not in parts}


@contextmanager
def fitting(file: Path) -> Iterator[None]:
    """PyTorch reports stored weights that do not fit as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ReverieError(f"{file} does not fit the agent that was built for it: {cause}") from error

"""What a policy file holds of an agent: its weights without what only training needs, and their roles."""

from typing import Literal

from torch import nn

from reverie.core.imports import is_built_in
from reverie.core.protocols import State
from reverie.nets.layers import Target, TrainingOnly

# A `setting` is state that the options or the run's progress decide, such as a temperature.
Role = Literal["encoder", "critic", "model", "setting"]
# For each role, the dotted paths of the attributes that have it. What has none belongs to the policy.
Roles = dict[str, list[str]]


def policy_state_dict(agent: nn.Module) -> State:
    passing = tuple(f"{name}." for name, part in agent.named_modules() if isinstance(part, TrainingOnly))
    state = {name: value for name, value in agent.state_dict().items() if not name.startswith(passing)}
    for prefix, part in agent.named_modules():
        key = f"{prefix}._extra_state".lstrip(".")
        if isinstance(state.get(key), dict):
            # As Reverie's and PyTorch's optimisers both have.
            optimizers = [name for name, value in vars(part).items() if hasattr(value, "param_groups")]
            state[key] = {name: value for name, value in state[key].items() if name not in optimizers}
    return state


def load_policy_state_dict(agent: nn.Module, state: State) -> None:
    unfilled = set(policy_state_dict(agent)) ^ set(state)
    if unfilled:
        raise RuntimeError(f"only one of the two has {', '.join(sorted(unfilled)[:3])}")
    agent.load_state_dict(state, strict=False)
    for part in agent.modules():
        if isinstance(part, Target):
            part.hard_update()


def roles_of(agent: nn.Module) -> Roles:
    """As its modules declare them in `weight_roles`. A user's undeclared attributes go by their names."""
    roles: Roles = {}
    is_users: dict[str, bool] = {}
    for prefix, module in agent.named_modules(remove_duplicate=False):
        is_container = isinstance(module, nn.ModuleDict | nn.ModuleList | nn.Sequential)
        is_users[prefix] = (
            is_users[prefix.rpartition(".")[0]] if is_container else not is_built_in(type(module))
        )
        declared = dict(getattr(module, "weight_roles", {}))
        if is_users[prefix]:
            for name in (*module._modules, *module._parameters, *module._buffers):
                if not any(name in names for names in declared.values()):
                    for role in roles_by_name(name):
                        declared[role] = (*declared.get(role, ()), name)
        for role, names in declared.items():
            roles.setdefault(role, []).extend(f"{prefix}.{name}".lstrip(".") for name in names)
    return roles


def roles_by_name(attribute: str) -> list[Role]:
    found: dict[Role, bool] = {
        "encoder": attribute.endswith("encoder"),
        "critic": any(word in attribute for word in ("critic", "value_head", "advantage_head")),
        "setting": attribute == "log_temperature",
    }
    return [role for role, has_it in found.items() if has_it]

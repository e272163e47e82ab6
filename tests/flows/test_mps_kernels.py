"""Nothing here has an Apple GPU. So the operators of a run are looked up in PyTorch's own list of kernels."""

from functools import cache, partial
from importlib import resources

import pytest
import yaml
from gymnasium.spaces import Discrete
from torch.utils._python_dispatch import TorchDispatchMode

import reverie as rv
from reverie.agents import ONLINE
from reverie.testing.checks import usable_spaces
from reverie.testing.tasks import Match, Spot
from tests.agents.test_suite import QUICK
from tests.quick import long

# They serve every device.
GENERIC = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# iLQR moves its Hessians to the CPU for it.
ON_THE_HOST = {"_linalg_eigh"}


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator.__name__.removesuffix(".default"))
        return operator(*args, **(kwargs or {}))


@cache
def declarations():
    text = resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}


def has_mps_kernel(name):
    entry = declarations().get(name)
    if entry is None:
        # It is generated from another one, or is no part of ATen.
        return True
    keys = {key for keys in entry.get("dispatch", {}) for key in keys.split(", ")}
    if "MPS" in keys or keys.intersection(GENERIC):
        return True
    if "structured_delegate" in entry:
        return has_mps_kernel(entry["structured_delegate"])
    return not keys and "ufunc_inner_loop" not in entry


def test_the_list_tells_the_two_kinds_apart():
    assert [has_mps_kernel(name) for name in ("take", "index.Tensor", "add.Tensor")] == [False, True, True]


CASES = [
    *((agent, None, {}) if agent in ("ppo", "rainbow") else long(agent, None, {}) for agent in ONLINE),
    *(long(agent, partial(Spot, Discrete(3)), {}) for agent in ("ppo", "pqn", "iqn")),
    *(long(agent, None, {"memory": "gru", "sequence_length": 4}) for agent in ("ppo", "rainbow")),
]


@pytest.mark.parametrize(("agent", "env", "memory"), CASES)
def test_every_operator_of_a_run_has_a_kernel(agent, env, memory, tmp_path, monkeypatch):
    monkeypatch.setattr("reverie.nets.optim.FUSED_DEVICES", ())
    env = env or partial(Match, usable_spaces(agent)[0], length=7)
    options = QUICK[agent] | {
        "steps": 240,
        "eval_episodes": 0,
        "capture": False,
        "device": "cpu",
        "quiet": True,
    }
    with Names() as names:
        assert rv.train(agent, env, out=tmp_path, **options, **memory).summary["updates"]
    assert {name for name in names.seen - ON_THE_HOST if not has_mps_kernel(name)} == set()

"""Which device a run gets. The choice is made on the CPU, so a machine's GPUs are only described here."""

import importlib
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.spaces import Discrete

import reverie as rv
from reverie.core import devices
from reverie.experiment import placement
from reverie.experiment.processes import call_apart
from reverie.experiment.recipe import Recipe
from reverie.testing.tasks import Spot
from tests.experiment.helpers import settings, tiny

GB = 10**9


@pytest.fixture
def gpus(monkeypatch):
    """The free bytes of each GPU, to be set by the test."""
    free = [80 * GB]

    def resolve(name):
        return torch.device(name if name == "cpu" or ":" in name else "cuda:0")

    monkeypatch.setattr(placement, "resolve_device", resolve)
    monkeypatch.setattr(placement, "free_memory", lambda device: free[device.index])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return free


def recipe(agent="ppo", env="CartPole-v1", **options):
    return Recipe.resolve(agent, env, {"preset": "none"} | options, {})


def simulator(device):
    raise AssertionError("It may not be opened for a look.")


@pytest.mark.parametrize(
    ("agent", "env", "options", "chosen"),
    [
        ("ppo", "CartPole-v1", {}, "cpu"),
        ("ppo", "gym/CartPole-v1", {"num_envs": 64}, "cpu"),
        ("ppo", gymnasium.make("CartPole-v1"), {}, "cpu"),
        ("ppo", gymnasium.make_vec("CartPole-v1", 2), {}, "cpu"),
        ("ppo", "CartPole-v1", {"num_envs": 4096}, "auto"),
        ("sac", "Pendulum-v1", {"hidden": [512, 512]}, "auto"),
        ("dqn", partial(Spot, Discrete(3)), {}, "auto"),
        ("ppo", simulator, {}, "auto"),
        ("ppo", "gym/CartPole-v1", {"live": True}, "auto"),
        ("ppo", "CartPole-v1", {"device": "cuda"}, "cuda"),
    ],
)
def test_auto_leaves_a_small_network_with_few_slots_on_the_cpu(agent, env, options, chosen, gpus):
    before = torch.get_rng_state()
    assert placement.with_device(recipe(agent, env, **options)).env_config.device == chosen
    assert torch.equal(torch.get_rng_state(), before)


def test_auto_passes_over_a_gpu_that_pytorch_has_no_kernels_for(monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "try_computing", fail)
    monkeypatch.setattr(devices, "_gpu_works", devices._gpu_works.__wrapped__)
    with pytest.warns(rv.ReverieWarning, match="The CPU is used.*no kernel image"):
        assert devices.resolve_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("free", "visible", "most", "expected"),
    [
        ([80, 80, 80], None, 5, "0 1 2 0 1"),
        # A run takes 10 GB for its replay, and 2 for its process.
        ([13, 30], None, 8, "0 1 1"),
        ([5, 30], "6,GPU-b2", 8, "GPU-b2 GPU-b2"),
        ([5, 7], None, 8, "1"),
    ],
)
def test_runs_spread_over_the_gpus_within_their_memory(free, visible, most, expected, gpus, monkeypatch):
    gpus[:] = [each * GB for each in free]
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    # A row is four floats seen, an int64 action, two floats and two flags.
    large = recipe("dqn", device="cuda", **{"storage.capacity": 10 * GB // 34})
    lanes = placement.lanes_for([recipe("dqn"), large], most)
    assert [lane["CUDA_VISIBLE_DEVICES"] for lane in lanes] == expected.split()


def test_observations_on_the_host_take_no_room_on_a_gpu(gpus):
    gpus[:] = [7 * GB]
    on_gpu, on_host = (
        recipe("dqn", partial(Spot, Discrete(3)), storage_device=where, **{"storage.capacity": 2 * 10**6})
        for where in ("auto", "cpu")
    )
    assert [len(placement.lanes_for([each], 8)) for each in (on_gpu, on_host)] == [1, 3]


def test_runs_stay_on_a_gpu_that_is_named_and_small_ones_need_none(gpus):
    gpus[:] = [80 * GB, 5 * GB]
    assert placement.lanes_for([recipe(device="cuda:1")], 8) == [{}, {}]
    assert placement.lanes_for([recipe()], 8) == [{}] * 8


@pytest.mark.long
def test_a_lanes_variables_are_set_before_a_users_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "in_lane.py").write_text(
        "import os\nLANE = os.getenv('LANE')\ndef lane():\n    return LANE\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    calls = [importlib.import_module("in_lane").lane] * 4
    seen = [result for _, result in sorted(call_apart(calls, [{"LANE": "a"}, {"LANE": "b"}]))]
    assert set(seen[:2]) == set(seen) == {"a", "b"}


@pytest.mark.gpu
@pytest.mark.parametrize(("slots", "device"), [(2, "cpu"), (4096, "cuda:0")])
def test_a_run_and_its_seeds_record_what_auto_chose(slots, device, tmp_path):
    options = tiny(device="auto", num_envs=slots, rollout_steps=4 * slots, batch_size=slots, steps=8 * slots)
    rv.train("ppo", "CartPole-v1", out=tmp_path / "one", **options)
    rv.train_seeds("ppo", "CartPole-v1", seeds=2, out=tmp_path, **options)
    assert [settings(tmp_path / name)["device"] for name in ("one", "seed-0", "seed-1")] == [device] * 3

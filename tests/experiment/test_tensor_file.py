import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import reverie as rv
from reverie.experiment import tensor_file


def test_nested_state_comes_back_as_it_was(tmp_path):
    shared = torch.arange(6.0).reshape(2, 3)
    tensors = {"a": shared, "b": shared, "c": shared.T, "d": shared[1], "empty": torch.zeros(0, 2)}
    tensors |= {"flag": torch.tensor(True), "half": torch.ones(2, dtype=torch.bfloat16)}
    plain = {"big": 2**100, "tuple": (1, [None, 0.1]), "bytes": b"\0\xff", "none": b"", "keys": {1: "a"}}
    plain |= {"lookalike": {"$tensor": "a"}, "infinity": float("inf")}
    tensor_file.save(tmp_path / "file", "policy", {"tensors": tensors, "plain": plain, "array": np.eye(2)})
    state = tensor_file.load(tmp_path / "file", "policy")
    torch.testing.assert_close(state["tensors"], tensors, rtol=0, atol=0)
    assert state["plain"] == plain
    np.testing.assert_array_equal(state["array"], np.eye(2), strict=True)


def test_a_replay_is_written_from_its_own_memory(tmp_path):
    replay = rv.Replay(rv.make_env("atari/pong", backend="ale").spec, capacity=3000)
    replay.written.fill_(3000)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        tensor_file.save(tmp_path / "file", "checkpoint", replay.state_dict())
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert (tmp_path / "file").stat().st_size > 20e6
    assert peak + allocated < 2e6


def test_nothing_is_pickled(tmp_path):
    with pytest.raises(rv.ReverieError, match="Cannot save agent/notes, a set"):
        tensor_file.save(tmp_path / "file", "policy", {"agent": {"notes": {1}}})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a Reverie policy"),
        ({"reverie": '{"format": "checkpoint"}'}, "holds a checkpoint, not a policy"),
        ({"reverie": '{"format": "policy", "version": 99}'}, "Upgrade Reverie"),
    ],
)
def test_another_kind_of_file_is_named_as_such(tmp_path, metadata, message):
    save_file({"weight": torch.ones(1)}, tmp_path / "file", metadata)
    with pytest.raises(rv.ReverieError, match=message):
        rv.load(tmp_path / "file")

import copy
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from reverie.core.state import attribute_state, load_attribute_state


def owner(seed):
    return SimpleNamespace(
        count=seed,
        table=torch.full((2,), float(seed)),
        growing=torch.zeros(seed),
        layer=torch.nn.Linear(1, 1),
        torch_draws=torch.Generator().manual_seed(seed),
        numpy_draws=np.random.default_rng(seed),
        skipped=seed,
        _private=seed,
    )


def test_public_attributes_are_restored_in_place():
    saved = owner(1)
    restored = owner(2)
    table = restored.table
    load_attribute_state(restored, copy.deepcopy(attribute_state(saved, skip=["skipped"])))
    assert (restored.count, restored.skipped, restored._private) == (1, 2, 2)
    assert table.tolist() == [1, 1]
    assert restored.growing.shape == (1,)
    assert restored.layer.weight == saved.layer.weight
    assert restored.numpy_draws.random() == saved.numpy_draws.random()
    assert torch.equal(restored.torch_draws.get_state(), saved.torch_draws.get_state())


def test_a_tensor_that_became_a_number_is_restored():
    restored = SimpleNamespace(best=torch.zeros(()))
    load_attribute_state(restored, attribute_state(SimpleNamespace(best=2.5)))
    assert restored.best == 2.5


def test_plain_containers_are_saved_and_lists_of_weights_are_not():
    saved = SimpleNamespace(phase="b", seen={1: [2.0, None]}, recent=deque([1, 2]), weights=[torch.ones(1)])
    fresh = SimpleNamespace(phase="a", seen={}, recent=deque([7], maxlen=2), weights=[])
    load_attribute_state(fresh, attribute_state(saved))
    assert (fresh.phase, fresh.seen, fresh.weights) == ("b", {1: [2.0, None]}, [])
    assert (list(fresh.recent), fresh.recent.maxlen) == ([1, 2], 2)


@pytest.mark.parametrize(
    ("dtype", "number"), [(torch.int64, 2**40), (torch.bool, True), (torch.float32, 0.5)]
)
def test_a_stored_number_fills_a_tensor_in_place(dtype, number):
    counter = torch.zeros((), dtype=dtype)
    restored = SimpleNamespace(counter=counter)
    load_attribute_state(restored, {"counter": number})
    assert restored.counter is counter
    assert counter.item() == number


@pytest.mark.parametrize(
    ("tensor", "number"),
    [
        (torch.tensor(0), 2.5),
        (torch.tensor(0), float("inf")),
        (torch.tensor(False), 2),
        (torch.zeros(2), 1.0),
    ],
)
def test_a_number_replaces_a_tensor_that_cannot_hold_it(tensor, number):
    restored = SimpleNamespace(best=tensor)
    load_attribute_state(restored, {"best": number})
    assert restored.best is number

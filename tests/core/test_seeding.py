import random

import numpy as np
import pytest
import torch

from reverie.core.seeding import child_seed, forked

CPU = torch.device("cpu")


def draws():
    return random.random(), np.random.standard_normal(), torch.rand(()).item()


def test_child_seeds_of_neighbouring_runs_share_nothing():
    paths = [(role, slot) for role in ("train", "eval") for slot in range(50)]
    seeds = {child_seed(seed, *path) for seed in range(5) for path in paths}
    assert len(seeds) == 500
    assert all(0 <= seed < 2**31 for seed in seeds)


def test_a_seeded_fork_repeats_itself():
    results = []
    for seed in (1, 1, 2):
        with forked(CPU, seed):
            results.append(draws())
    assert results[0] == results[1]
    assert not set(results[0]) & set(results[2])


def test_a_fork_leaves_the_generators_alone_even_when_it_fails():
    with forked(CPU):
        expected = draws()
    with pytest.raises(KeyError), forked(CPU, 5):
        draws()
        raise KeyError
    assert draws() == expected

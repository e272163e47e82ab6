import math

import torch

from reverie.core import tree
from reverie.core.records import Decision
from reverie.core.tree import find_non_finite


def test_dicts_are_matched_by_key_inside_records():
    one = Decision({"a": torch.tensor([1]), "b": torch.tensor([2])})
    other = Decision({"b": torch.tensor([4]), "a": torch.tensor([3])})
    joined = tree.concatenate(one, other).action
    assert (joined["a"].tolist(), joined["b"].tolist()) == ([1, 3], [2, 4])


def test_selection_takes_whole_rows_and_lets_no_nan_through():
    chosen = torch.tensor([[1.0, 2], [torch.nan, torch.nan]])
    assert tree.select(torch.tensor([True, False]), chosen, torch.zeros(2, 2)).tolist() == [[1, 2], [0, 0]]


def test_a_non_finite_number_is_found_with_its_path_and_row():
    obs = {"steps": torch.arange(2), "goal": torch.tensor([[0.0, 1], [2, -math.inf]])}
    assert find_non_finite(obs, "obs") == ("obs['goal']", 1, -math.inf)


def test_finite_numbers_whose_sum_overflows_are_not_a_fault():
    assert find_non_finite(torch.full((4,), 3e38), "obs") is None

import numpy as np
import pytest
import torch

from reverie.core import tree
from reverie.nets.normalizers import Normalizer, Rewards
from tests.envs.toy_envs import step_of


def observed(rows, mask, batch):
    normalizer = Normalizer(rows.shape[1])
    hidden = rows.where(mask.unsqueeze(1), torch.nan)
    for part, part_mask in zip(hidden.split(batch), mask.split(batch), strict=True):
        normalizer.observe(part, part_mask)
    return normalizer


@pytest.mark.parametrize("batch", [1, 7, 600])
def test_statistics_equal_numpys_over_the_masked_rows(batch):
    rows = torch.randn(600, 4) * torch.tensor([1, 1e-6, 1e6, 1]) + torch.tensor([0, 0, 5e6, 1e4])
    mask = torch.rand(600) < 0.7
    mask[:10] = False
    normalizer = observed(rows, mask, batch)
    kept = rows[mask].double().numpy()
    assert normalizer.count == len(kept)
    np.testing.assert_allclose(normalizer(rows[mask]), (kept - kept.mean(0)) / kept.std(0), atol=0.02)


@pytest.mark.parametrize("batch", [1, 7, 600])
def test_a_constant_column_is_not_magnified(batch):
    rows = torch.tensor([0, 0.1, -3.7, 12345.678]).expand(600, 4)
    normalizer = observed(rows, torch.ones(600, dtype=torch.bool), batch)
    assert normalizer.scale.tolist() == [1, 1, 1, 1]
    np.testing.assert_allclose(normalizer(rows[:1]), 0, atol=0.01)


def test_a_fit_forgets_earlier_rows_and_outliers_are_clipped():
    normalizer = Normalizer(1)
    normalizer.fit(100 * torch.randn(50, 1))
    normalizer.fit(torch.tensor([[1.0], [5]]))
    assert normalizer(torch.tensor([[1.0], [7], [1e9]]))[:, 0].tolist() == [-1, 2, 10]


@pytest.mark.parametrize("batch", [1, 5, 40])
@pytest.mark.parametrize("clip", [False, True])
def test_rewards_are_scaled_by_the_root_mean_square_return(batch, clip):
    generator = np.random.default_rng(0)
    kinds = generator.choice(list("fmmm--"), (40, 3))
    values = generator.normal(1, 3, (40, 3)).astype(np.float32)
    returns = []
    for slot in range(3):
        running = 0.0
        for kind, value in zip(kinds[:, slot], values[:, slot], strict=True):
            if kind == "f":
                running = 0.0
            elif kind == "m":
                running = 0.9 * running + (np.clip(value, -1, 1) if clip else value)
                returns.append(running)
    steps = [step_of(row, reward=torch.tensor(paid)) for row, paid in zip(kinds, values, strict=True)]
    rewards = Rewards(3, 0.9, normalize=True, clip=clip)
    for start in range(0, 40, batch):
        rewards.observe(tree.map_leaves(lambda *rows: torch.stack(rows), *steps[start : start + batch]))
    expected = (1 if clip else 4) / np.sqrt(np.mean(np.square(returns)))
    assert rewards(torch.tensor(4.0)).item() == pytest.approx(expected, rel=1e-5)

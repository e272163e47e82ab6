import pytest
import torch
from gymnasium.spaces import Discrete

import reverie as rv
from reverie.storage.prioritized import SumTree
from reverie.testing import Match, Pauses

CPU = torch.device("cpu")


def filled(ticks, slots=1, idle=0.0, frame_stack=1, **options):
    env = Pauses([rv.make_env(Match(Discrete(2))) for _ in range(slots)], idle)
    env = rv.make_env(env, frame_stack=frame_stack)
    replay = rv.PrioritizedReplay(env.spec, **options)
    collector = rv.Collector(env, rv.make_agent("dqn", env.spec, hidden=()), replay)
    for _ in range(ticks):
        collector.tick()
    return replay


def rows_of(batch):
    columns = [batch.obs.flatten(1), batch.next_obs.flatten(1), batch.reward * batch.valid]
    return {tuple(row) for row in torch.cat(columns, dim=1).tolist()}


@pytest.mark.parametrize("size", [1, 31, 33, 5000])
def test_the_tree_draws_in_proportion_and_never_an_empty_leaf(size):
    tree = SumTree(size, CPU)
    leaves = torch.randperm(size)[:5]
    weights = torch.arange(1.0, len(leaves) + 1)
    tree.set(torch.arange(size), torch.full((size,), 1e9))
    tree.set(torch.arange(size), torch.zeros(size))
    tree.set(leaves, weights)
    counts = tree.draw(50_000).bincount(minlength=size)
    assert counts[leaves].sum() == 50_000
    torch.testing.assert_close(counts[leaves] / 50_000, weights / weights.sum(), atol=0.01, rtol=0)


def test_priorities_1_and_3():
    replay = filled(3, capacity=100, alpha=1.0, beta=1.0)
    low, high = replay.sample(100).index.unique()
    replay.reprioritize(torch.stack([low, high]), torch.tensor([1.0, -3.0]))
    batch = replay.sample(20_000)
    assert (batch.index == high).float().mean() == pytest.approx(0.75, abs=0.01)
    assert batch.weight[batch.index == low].unique().tolist() == [1]
    assert batch.weight[batch.index == high].unique().tolist() == pytest.approx([1 / 3])
    assert replay.highest == 3


@pytest.mark.parametrize("frame_stack", [1, 3])
@pytest.mark.parametrize("ticks", [8, 23, 60])
def test_it_draws_exactly_the_valid_transitions_as_the_rings_wrap(ticks, frame_stack):
    replay = filled(ticks, slots=3, idle=0.4, frame_stack=frame_stack, capacity=21)
    assert rows_of(replay.sample(2000, n_step=2)) == rows_of(replay.everything(n_step=2))


def test_priorities_come_from_unweighted_errors():
    batch = filled(9, capacity=100).sample(2)
    batch.weight = torch.tensor([1.0, 0.5])
    assert batch.weighted_mean(torch.tensor([4.0, 16.0]), torch.tensor([2.0, 4.0])) == 6
    assert batch.error.tolist() == [2, 4]


def test_priority_alpha_reaches_a_prioritised_storage_that_was_named():
    env = rv.make_env("CartPole-v1")
    agent = rv.make_agent("rainbow", env.spec, storage=rv.PrioritizedReplay, priority_alpha=0.9)
    assert rv.OffPolicy(env, agent).storage.alpha == 0.9


def test_an_agent_that_gives_no_errors_is_refused(tmp_path):
    class Careless(rv.DQN):
        def update(self, batch):
            return {}

    with pytest.raises(rv.ReverieError, match="weighted_mean"):
        rv.train(Careless, "CartPole-v1", prioritized=True, steps=300, warmup_steps=100, out=tmp_path)

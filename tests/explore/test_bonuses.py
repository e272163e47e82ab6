"""Each bonus against a worked example, and against what it is for: paying more for what is new."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from scipy.spatial import cKDTree
from torch import nn

import reverie as rv
from reverie.core.parts import Several
from reverie.explore.intrinsic import BONUSES
from reverie.explore.intrinsic.archives import Recent, Reservoir, nearest
from reverie.explore.intrinsic.base import Moments
from reverie.explore.intrinsic.explorer import Explorer, Novelty
from tests.quick import long_except

NAMES = [name for name in BONUSES if name != "none"]
SPEC = rv.Spec(observation_space=Box(-np.inf, np.inf, (2,)), action_space=Discrete(2))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def explorer_of(choice, spec=SPEC):
    return Explorer(Several.choose("intrinsic", BONUSES, choice), rv.Senses(spec), reward_free=True)


def in_plain_space(name, **options):
    """A bonus whose embedding is the observation itself."""
    bonus = explorer_of({"name": name, "features": 2, **options}).bonuses[0]
    owner = getattr(bonus, "archive", bonus)
    owner.embed = nn.Identity()
    return bonus


def moves(before, after, action=0):
    before, after = torch.as_tensor(before).float(), torch.as_tensor(after).float()
    return rv.Moves(obs=before, action=torch.as_tensor(action).expand(len(before)), next_obs=after)


def tick(obs, first=False, ready=True):
    obs = torch.as_tensor(obs).float().reshape(-1, 2)
    first, ready = (torch.as_tensor(flag).expand(len(obs)) for flag in (first, ready))
    zeros = torch.zeros(len(obs))
    return rv.Step(obs=obs, reward=zeros, cont=zeros + 1, first=first, last=zeros > 0, ready=ready)


def episode(bonus, observations, memory=None):
    """The episodic bonus of each observation after the first."""
    memory = memory or bonus.initial(1, None)
    with torch.no_grad():
        return [
            bonus.episodic(tick(obs, index == 0), memory).item() for index, obs in enumerate(observations)
        ][1:]


def test_pseudo_counts():
    # Squared distances: 4; then 0 and 4. Their running mean is 4, then 8 / 3.
    far = 1e-4 / (1 - 0.008 + 1e-4)
    farther = 1e-4 / (1.5 - 0.008 + 1e-4)
    expected = [1 / (math.sqrt(far) + 0.001), 1 / (math.sqrt(1 + farther) + 0.001)]
    assert episode(in_plain_space("pseudo-counts"), [[0, 0], [2, 0], [0, 0]]) == pytest.approx(expected)


def test_pseudo_counts_pay_nothing_past_a_similarity_of_8():
    bonuses = episode(in_plain_space("pseudo-counts", k=100), [[1, 1]] * 66)
    assert bonuses[62:] == pytest.approx([1 / (math.sqrt(63) + 0.001), 0, 0])


def test_rnd():
    bonus = explorer_of("rnd").bonuses[0]
    bonus.error.target = nn.Identity()
    bonus.error.predictor = Function(lambda obs: obs / 2)
    assert bonus.lifelong(moves([[9, 9]], [[2, 4]])).item() == (1 + 4) / 2


def test_icm():
    bonus = in_plain_space("icm")
    bonus.dynamics = Function(lambda both: both[:, :2] + both[:, 2:])
    # From (1, 1), the second action is predicted to lead to (1, 2).
    assert bonus.lifelong(moves([[1, 1]], [[4, 3]], action=1)).item() == (9 + 1) / 2


def test_girm():
    bonus = in_plain_space("girm", true_share=0.25)
    bonus.encoder = Function(lambda both: both[:, 2:].repeat(1, 2))
    bonus.decoder = Function(lambda both: both[:, :2] + both[:, 2:])
    # It infers (4, 0), and the true action is (0, 1). Their mix (3, 0.25) leads to (4, 1.25).
    assert bonus.lifelong(moves([[1, 1]], [[5, 1]], action=1)).item() == (1 + 0.25**2) / 2


def test_ride():
    bonus = in_plain_space("ride")
    assert bonus.lifelong(moves([[1, 1]], [[4, 5]])).item() == 5
    visits = episode(bonus, [[0, 0], [1, 0], [0, 0], [0, 1], [0, 0]])
    assert visits == pytest.approx([1, 2**-0.5, 1, 3**-0.5])


def test_ngu():
    bonus = in_plain_space("ngu")
    bonus.error = Function(lambda obs: obs[:, 0])
    # The errors 1 and 3 have a mean of 2 and a deviation of 1.
    assert bonus.lifelong(moves([[0, 0]] * 2, [[1, 0], [3, 0]])).tolist() == pytest.approx([1, 2], rel=1e-3)
    assert bonus.eval().lifelong(moves([[0, 0]], [[99, 0]])).item() == 5
    assert episode(bonus, [[0, 0], [2, 0]]) == episode(in_plain_space("pseudo-counts"), [[0, 0], [2, 0]])


@pytest.mark.parametrize(("name", "expected"), [("re3", math.log(1 + 9)), ("rise", 3)])
def test_state_entropy(name, expected):
    bonus = in_plain_space(name)
    bonus.archive.observe(torch.tensor([[float(x), 0] for x in (9, 1, 20, 2, 3, 4)]))
    assert bonus.lifelong(moves([[7, 7]], [[0, 0]])).item() == pytest.approx(expected)


def test_revd():
    bonus = in_plain_space("revd", k=1, memory=2)
    latest = [[10.0, 0], [11, 0]]
    bonus.archive.observe(torch.tensor([[99.0, 99], [0, 0], [2, 0], *latest]))
    # The two lie 1 apart, and 8 and 9 from the stretch before.
    expected = [math.tanh(1) * math.sqrt(distance / (1 + 1)) for distance in (8, 9)]
    assert bonus.lifelong(moves(latest, latest)).tolist() == pytest.approx(expected)


def test_e3b():
    points = np.random.default_rng(0).normal(size=(6, 2))
    inverses = [np.linalg.inv(points[:count].T @ points[:count] + 0.1 * np.eye(2)) for count in range(1, 6)]
    expected = [point @ inverse @ point for point, inverse in zip(points[1:], inverses, strict=True)]
    assert episode(in_plain_space("e3b"), points) == pytest.approx(expected, rel=1e-3)


def walk(start, length):
    """Steps of 0.1 to the left or the right, within 0.3 of `start`."""
    action = torch.randint(2, (length,))
    places = [0]
    for chosen in action.tolist():
        places.append(max(min(places[-1] + 2 * chosen - 1, 3), -3))
    path = torch.tensor(places).unsqueeze(1) * 0.1 + torch.tensor(start)
    return moves(path[:-1], path[1:], action)


def show(explorer, obs):
    step = tick(obs)
    explorer.observe(rv.Step(**{name: value[None] for name, value in vars(step).items() if name != "info"}))


@pytest.mark.parametrize("name", long_except(["rnd", "girm", "ride"], NAMES))
def test_unseen_states_pay_more_than_well_visited_ones(name):
    explorer = explorer_of(name)
    for _ in range(30):
        visited = walk([0.0, 0.0], 128)
        show(explorer, visited.next_obs)
        explorer.score(visited, rv.Status(), real=True)
    novelty = Novelty(explorer, 1, None, torch.device("cpu"))
    again = walk([0.0, 0.0], 200)
    away = again.next_obs[-1] + torch.arange(9).unsqueeze(1) * torch.tensor([0.1, 0.3])
    path = torch.cat([again.obs, away])
    stored = [novelty(tick(obs, first=index == 0)) for index, obs in enumerate(path)][1:]
    scored = moves(path[:-1], path[1:], torch.cat([again.action, torch.ones(8, dtype=torch.int64)]))
    scored.episodic = {key: torch.cat([each[key] for each in stored]) for key in stored[0]}
    show(explorer, scored.next_obs)
    bonus = explorer.raw(0, scored)
    assert bonus[-8:].mean() > 1.5 * bonus[-100:-8].mean()


@pytest.mark.parametrize("name", ["pseudo-counts", "ride", "e3b"])
def test_episodic_memory_is_each_slots_own_and_ignores_idle_ticks(name):
    bonus = in_plain_space(name)
    path = [[0, 0], [1, 0], [0, 0], [1, 0]]
    memory = bonus.initial(2, None)
    seen = []
    for index, obs in enumerate(path):
        bonus.episodic(tick([[5, 5], obs], ready=[False, False]), memory)
        seen.append(bonus.episodic(tick([obs, obs], [index == 0, False], [True, False]), memory)[0].item())
    assert seen[1:] == pytest.approx(episode(bonus, path))
    assert not any(values[1].any() for values in memory.values() if values.dim())


@pytest.mark.parametrize("name", ["pseudo-counts", "ride", "e3b"])
def test_a_new_episode_starts_with_an_empty_memory(name):
    bonus = in_plain_space(name)
    memory = bonus.initial(1, None)
    path = [[0, 0], [1, 0]]
    assert episode(bonus, path, memory) == pytest.approx(episode(bonus, path, memory))


def test_episodic_memory_is_bounded_and_keeps_the_newest():
    bonus = in_plain_space("ride", memory=2)
    assert bonus.initial(3, 100)["ring"].shape == (3, 2)
    assert episode(bonus, [[0, 0], [1, 0], [2, 0], [0, 0], [2, 0]]) == pytest.approx([1, 1, 1, 2**-0.5])


def test_the_search_agrees_with_scipy(monkeypatch):
    monkeypatch.setattr("reverie.explore.intrinsic.archives.PAIRS_AT_ONCE", 500)
    memory = torch.randn(2, 50, 3) + 30
    queries = torch.cat([memory[:, :1], torch.randn(2, 20, 3) + 30], dim=1)
    held = torch.arange(50) < torch.tensor([[50], [2]])
    found = nearest(queries, memory, 4, held).sqrt()
    for group in range(2):
        expected, _ = cKDTree(memory[group][held[group]]).query(queries[group], k=4)
        np.testing.assert_allclose(found[group], expected, atol=2e-3)
    assert found[:, 0, 0].tolist() == [0, 0]


def test_a_reservoir_is_an_even_sample_of_the_run():
    archive = Reservoir(rv.Senses(SPEC), 2, 500)
    archive.embed = nn.Identity()
    for rows in torch.arange(10_000.0).unsqueeze(1).expand(-1, 2).split(700):
        archive.observe(rows)
    assert len(archive.held().unique()) == 500
    assert archive.held()[:, 0].histc(4, 0, 10_000).tolist() == pytest.approx([125] * 4, abs=35)


def test_an_archive_follows_the_statistics_of_its_inputs():
    explorer = explorer_of("revd")
    first = torch.randn(10, 2)
    show(explorer, first)
    show(explorer, 50 + torch.randn(10, 2))
    archive = next(part for part in explorer.modules() if isinstance(part, Recent))
    torch.testing.assert_close(archive.embeddings[:10], archive.embed(first))


def test_several_bonuses_share_their_networks():
    rnd, ngu, icm, e3b, re3, rise = explorer_of("rnd,ngu,icm,e3b,re3,rise").bonuses
    assert rnd.error is ngu.error
    assert ngu.embed is icm.embed is e3b.embed
    assert re3.archive is rise.archive
    assert re3.archive.embed is rnd.error.target


def test_moments_are_those_of_all_values_so_far_and_rest_in_imagination():
    values = 3 * torch.randn(300) + 7
    moments = Moments()
    for part in values.split(70):
        moments(part)
    moments.eval()(torch.randn(50))
    torch.testing.assert_close((moments.variance, moments.mean), torch.var_mean(values, correction=0))
    assert Moments()(torch.full((100,), 0.1)).abs().max() < 0.01


@pytest.mark.parametrize("name", ["rnd", "icm"])
def test_a_shrinking_error_does_not_make_living_costly(name):
    explorer = explorer_of(name)
    for _ in range(10):
        visited = walk([0.0, 0.0], 128)
        show(explorer, visited.next_obs)
        bonus, _ = explorer.score(visited, rv.Status(), real=True)
        assert abs(bonus.mean()) < 1e-4 * bonus.std()

"""Every way of running a counter must store the same transitions."""

from contextlib import closing
from functools import partial

import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from reverie.api import make_env
from reverie.flows.collector import Collector
from reverie.nets.normalizers import Rewards
from reverie.storage.replay import Replay
from reverie.storage.rollout import RolloutStorage
from reverie.testing import Pauses
from tests.envs.toy_envs import Announcer, Counter

# Unequal lengths make slots end on different ticks.
LENGTHS = (3, 2)
# A forked worker starts at once; a spawned one would first import PyTorch.
VECTORS = {
    "sync": SyncVectorEnv,
    "sync-no-copy": partial(SyncVectorEnv, copy=False),
    "async": partial(AsyncVectorEnv, context="fork"),
    "async-pipes": partial(AsyncVectorEnv, context="fork", shared_memory=False),
}
WAYS = [("slots", None), ("pauses", None)] + [
    # Only with next-step autoreset are the kinds of vector env told apart.
    pytest.param(
        kind,
        mode,
        marks=[] if kind == "sync-no-copy" or mode is AutoresetMode.NEXT_STEP else pytest.mark.long,
    )
    for kind in VECTORS
    for mode in AutoresetMode
]


def open_counters(kind, mode, truncates=False):
    # Gymnasium's same-step mode itself loses a final observation that is rewritten in place.
    in_place = mode is not AutoresetMode.SAME_STEP
    factories = [partial(Counter, length, truncates, in_place=in_place) for length in LENGTHS]
    if kind == "pauses":
        return Pauses([make_env(factory, log_info=["success"]) for factory in factories])
    if kind == "slots":
        return make_env(lambda: factories.pop(0)(), num_envs=2, log_info=["success"])
    return make_env(VECTORS[kind](factories, autoreset_mode=mode), log_info=["success"])


@pytest.mark.parametrize(("kind", "mode"), WAYS)
@pytest.mark.parametrize("truncates", [False, True])
def test_no_transition_links_two_episodes(kind, mode, truncates):
    with closing(open_counters(kind, mode, truncates)) as env:
        replay = Replay(env.spec, capacity=200)
        collector = Collector(env, Announcer(), replay)
        for _ in range(40):
            collector.tick()
    expected = []
    for length, count in zip(LENGTHS, replay.transitions.tolist(), strict=True):
        assert count >= 2 * length
        for number in range(count):
            at = number % length
            ends = at + 1 == length
            expected.append([at, at + 10, 1, at + 1, truncates or not ends, number + 1, ends])
    batch = replay.everything()
    columns = [batch.obs, batch.action, batch.reward, batch.next_obs, batch.cont, batch.extras["number"]]
    assert torch.column_stack([*columns, batch.info["success"] == 1]).tolist() == expected
    assert collector.status.steps == len(expected)
    episodes = {
        (each.slot, each.total, each.length, *each.info.values()) for each in collector.episodes.finished
    }
    assert episodes == {(0, 3, 3, 1), (1, 2, 2, 1)}


@pytest.mark.parametrize(("kind", "mode"), WAYS)
def test_a_reset_at_any_tick_starts_whole_episodes(kind, mode):
    with closing(open_counters(kind, mode)) as env:
        collector = Collector(env, Announcer())
        for ticks in range(1, 12):
            collector.reset(ticks)
            for _ in range(ticks):
                collector.tick()
    assert {(each.slot, each.total, each.length) for each in collector.episodes.finished} == {
        (0, 3, 3),
        (1, 2, 2),
    }


@pytest.mark.parametrize("source", [Counter, lambda: SyncVectorEnv([Counter])], ids=["single", "vector"])
def test_reward_scaling_sees_six_rewards_in_two_episodes(source):
    env = make_env(source)
    storage = RolloutStorage(env.spec, 6)
    collector = Collector(env, Announcer(), storage)
    while not storage.full:
        collector.tick()
    rewards = Rewards(1, gamma=0.5, normalize=True, clip=False)
    rewards.observe(storage.drain().steps)
    assert rewards.count == 6
    assert rewards.mean_square.item() == pytest.approx((1 + 1.5**2 + 1.75**2) / 3)


@pytest.mark.parametrize("vector", [False, True])
def test_runs_with_neighbouring_seeds_share_no_env_seed(vector):
    built = []

    def factory():
        built.append(Counter())
        return built[-1]

    for seed in (0, 1):
        env = make_env(SyncVectorEnv([factory] * 4) if vector else factory, num_envs=4)
        env.reset(seed)
        for _ in range(4):
            env.step(torch.zeros(4, dtype=torch.int64))
    seeds = [seed for each in built for seed in each.seeds if seed is not None]
    assert len(set(seeds)) == len(seeds) == 8

"""On `meta` a tensor has no values. What runs there mixes no devices, and reads nothing back."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import reverie as rv
from reverie.agents.modes import train_mode
from reverie.core import spaces, tree
from reverie.core.records import Decision, Step
from reverie.envs.control import ControlEnv
from reverie.envs.control_tasks import TASKS
from reverie.experiment.experiment import make_flow
from reverie.explore.augment import AUGMENTATIONS
from reverie.models.env import ModelEnv
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay
from reverie.storage.rollout import RolloutStorage
from tests.flows.test_capture import CAPTURED, MEMORY
from tests.stand_in_devices import OnlyMeta

META = torch.device("meta")
SLOTS = 4
PIXELS = rv.Spec(
    observation_space=Box(0, 255, (4, 36, 36), np.uint8),
    action_space=Discrete(3),
    num_envs=SLOTS,
    device=META,
    frame_stack=4,
    frame_padding="zero",
)


@pytest.fixture(autouse=True)
def weights_move_in_place(monkeypatch):
    """As they do on the way to a card. Otherwise the optimisers would keep the old ones."""
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)


class Blank:
    """An env on the device, of any spec."""

    can_be_captured = True

    def __init__(self, spec):
        self.spec = spec
        self.obs = spaces.blank(spec.observation_space, SLOTS, META)

    def step(self, action=None):
        numbers = torch.zeros(SLOTS, device=META)
        flags = numbers > 0
        return Step(obs=self.obs, reward=numbers, cont=numbers, first=flags, last=flags, ready=flags)


def on_meta(agent, pixels=False, **options):
    task, usual = CAPTURED[agent]
    env = ControlEnv(TASKS[task](), SLOTS, META, 10)
    if pixels:
        env = Blank(replace(PIXELS, action_space=env.spec.action_space))
    learner = rv.make_agent(agent, env.spec, **{"hidden": [8], "batch_size": 8} | usual | options)
    return make_flow("auto", env, learner)


def tick(flow):
    """The steps of a tick, without the reads by the host that lie between them."""
    collector = flow.collector
    collector.stepper._hand_over(flow.env.step(collector.pending.action))
    assert collector._decide().is_meta
    collector.stepper._step_native_env(collector.pending.action)
    assert collector._receive().shape == (4,)
    collector.episodes.note_ends(collector.step.last)
    collector._store_latest()
    return collector.step, collector.pending


def test_the_guard_catches_a_stray_tensor_and_a_read():
    weights = torch.zeros(3, 3, device=META)
    stray = torch.zeros(3, dtype=torch.int64)
    with pytest.raises(AssertionError, match="met a tensor on cpu"), OnlyMeta():
        weights[stray]
    with pytest.raises(RuntimeError, match="meta"), OnlyMeta():
        bool(weights.sum() > 0)


@pytest.mark.parametrize("task", TASKS)
def test_a_control_env_steps(task):
    env = ControlEnv(TASKS[task](), SLOTS, META, 10)
    action = spaces.blank(env.spec.action_space, SLOTS, META)
    with OnlyMeta():
        env.reset(0)
        step = env.step(action)
    assert step.obs.shape == (SLOTS, *env.spec.observation_space.shape)


@pytest.mark.parametrize("memory", [{}, MEMORY], ids=["plain", "memory"])
@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize("agent", ["dqn", "rainbow", "iqn", "sac", "td3"])
@pytest.mark.matrix(every=3)
def test_an_off_policy_agent_ticks_samples_and_updates(agent, pixels, memory):
    flow = on_meta(agent, pixels, **memory)
    with OnlyMeta():
        with torch.no_grad():
            tick(flow)
            flow.collector.policy.is_over = True
            step, _ = tick(flow)
        flow.observe_steps(tree.map_leaves(lambda leaf: leaf[None], step))
        # Two, so that TD3's actor has its turn. Taking the next batch hands the errors to the priorities.
        metrics = [flow.agent.update(batch) for batch in flow._batches(2)]
    assert all(value.is_meta for value in metrics[1].values())
    assert len(metrics[1]) >= 3


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize("agent", ["ppo", "pqn"])
@pytest.mark.matrix(every=3)
def test_an_on_policy_agent_ticks_and_updates(agent, pixels, monkeypatch):
    flow = on_meta(agent, pixels)
    step_of_agent = flow.agent._update_minibatch
    steps_taken = []

    def counted_step(minibatch):
        steps_taken.append(tree.count_rows(minibatch["obs"]))
        return step_of_agent(minibatch)

    monkeypatch.setattr(flow.agent, "_update_minibatch", counted_step)
    # How many rounds a loop takes is all that the host may ask, and only outside the steps.
    monkeypatch.setattr("reverie.storage.rollout.repeat", lambda count: range(2))
    with OnlyMeta():
        with torch.no_grad():
            tick(flow)
        rollout = flow.storage.drain_padded()
        flow.observe_steps(rollout.steps)
        metrics = flow.agent.update(rollout)
    assert steps_taken == [8] * 4
    assert all(value.is_meta for value in metrics.values())


@pytest.mark.parametrize("storage_device", [None, META])
@pytest.mark.parametrize("kind", [Replay, PrioritizedReplay])
def test_a_replay_adds_and_samples(kind, storage_device):
    space = Dict(image=PIXELS.observation_space, speed=Box(-1, 1, (4, 2)))
    spec = replace(PIXELS, observation_space=space, storage_device=storage_device)
    replay, env = kind(spec, capacity=100), Blank(spec)
    replay.shows_windows = True
    with OnlyMeta():
        step = replace(env.step(), info={"action_mask": torch.ones(SLOTS, 3, dtype=torch.bool, device=META)})
        replay.add(Decision(step.first.long(), {"extra": step.reward}), step)
        batch = replay.sample(8, n_step=3)
        sequences = replay.sample_sequences(2, 5)
    assert batch.next_obs["image"].shape == (8, 4, 36, 36)
    assert sequences.valid.shape == (6, 2)


def test_a_rollout_storage_adds():
    storage, env = RolloutStorage(PIXELS, 16), Blank(PIXELS)
    with OnlyMeta():
        step = env.step()
        storage.add(Decision(step.first.long(), {"log_prob": step.reward}), step)
    assert storage.table.columns["extras"]["log_prob"].is_meta


@pytest.mark.parametrize("augment", [name for name, kind in AUGMENTATIONS.items() if kind])
def test_an_augmentation_runs(augment):
    spec = replace(PIXELS, observation_space=Box(0, 255, (3, 36, 36), np.uint8), frame_stack=1)
    agent = rv.make_agent("dqn", spec, augment=augment)
    obs = Blank(spec).obs
    with OnlyMeta(), train_mode(agent):
        assert agent.inputs(obs).shape == (SLOTS, 3, 36, 36)


def test_a_models_fit_takes_a_step_and_its_env_a_tick():
    flow = on_meta("dyna")
    world = flow.agent.world
    model = world.model
    rows = model.config.members * 4
    with OnlyMeta():
        obs, column = torch.zeros(rows, 3, device=META), torch.zeros(rows, 1, device=META)
        minibatch = {
            "inputs": torch.cat([obs, column], 1),
            "targets": torch.cat([obs, column], 1),
            "cont": column,
            "continued": column > 0,
            "choices": obs[:, :0],
        }
        assert model._step(minibatch, torch.ones(5, device=META)).shape == ()
    env = ModelEnv(world, lambda: obs, horizon=3, num_envs=rows)
    with OnlyMeta():
        # `reset` and `step` add only a swap of the random generators, whose states lie on the host.
        env._begin()
        assert env._advance(column).obs.shape == (rows, 3)


@pytest.mark.parametrize("planner", ["cem", "mppi", "random-shooting"])
def test_a_sampling_planner_plans(planner):
    env = ControlEnv(TASKS["Pendulum-v1"](), SLOTS, META, 10)
    agent = rv.make_agent("mpc", env.spec, planner=planner, horizon=2)
    carry = tree.to_device(agent.initial(SLOTS), META)
    with OnlyMeta(), torch.no_grad():
        decision, _ = agent.act(env.reset(0), carry, explore=True)
    assert decision.action.shape == (SLOTS, 1)

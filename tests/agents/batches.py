"""Hand-made specs and batches for the agents' tests."""

import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv

RAW = {"normalize_obs": False, "normalize_reward": False}


def spec_of(action_space=None, observation_space=None, num_envs=1):
    return rv.Spec(
        observation_space=Box(-10, 10, (1,)) if observation_space is None else observation_space,
        action_space=Discrete(2) if action_space is None else action_space,
        num_envs=num_envs,
    )


def step_of(obs):
    rows = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
    yes = torch.ones(rows, dtype=torch.bool)
    return rv.Step(obs=obs, reward=torch.zeros(rows), cont=torch.ones(rows), first=yes, last=~yes, ready=yes)


def transition(rewards, conts, action, next_obs=0.0):
    """One transition whose window holds these rewards."""
    return rv.Transitions(
        obs=torch.zeros(1, 1),
        action=action,
        reward=torch.tensor([rewards]),
        cont=torch.tensor([conts]),
        valid=torch.ones(1, len(rewards), dtype=torch.bool),
        next_obs=torch.full((1, 1), next_obs),
    )


@torch.no_grad()
def set_output(head, values):
    """Make an MLP with no hidden layer give `values`, whatever its input."""
    head.weight0.zero_()
    head.bias0.copy_(torch.tensor(values).reshape(head.bias0.shape))


def rollout_of(agent, env, decisions):
    storage = rv.RolloutStorage(env.spec, decisions)
    collector = rv.Collector(env, agent, storage)
    while not storage.full:
        collector.tick()
    return storage.drain()

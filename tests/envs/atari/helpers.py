import numpy as np
import torch

SHORT_GAMES = {"max_frames": 120}
TINY = {
    "steps": 100,
    "num_envs": 2,
    "warmup_steps": 80,
    "batch_size": 4,
    "hidden": [8],
    "encoder": {"features": 8, "channels": [2, 2, 2]},
    "storage.capacity": 200,
    "eval_episodes": 1,
    "env_kwargs": SHORT_GAMES,
}


def play(env, ticks, seed=0):
    """Random actions, and every step as the collector would see it."""
    generator = np.random.default_rng(seed)
    steps = [env.reset(seed)]
    actions = generator.integers(env.spec.action_space.n, size=(ticks, env.spec.num_envs))
    for action in actions:
        steps.append(env.step(torch.tensor(action)))
    return steps, actions


def column(steps, name):
    return torch.cat([getattr(step, name) for step in steps])

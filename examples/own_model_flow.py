"""Your own model-based control flow: after each fit, rehearse whole episodes while they get better."""

import math

import torch
from gymnasium.spaces import Discrete

import reverie as rv
from reverie.testing import Delayed


class Rehearsal(rv.ModelFlow):
    """`ModelFlow` warms up, collects, fits and checks the model. What follows a fit is up to `use_model`."""

    def __init__(self, env: rv.Env, agent: rv.Dyna, *, most_rounds: int = 20) -> None:
        super().__init__(env, agent)
        self.most_rounds = most_rounds

    def use_model(self) -> dict[str, float]:
        # A model is an env like any other, so the same collector and storage serve.
        stage = self.agent.world.as_env(num_envs=64)
        storage = rv.RolloutStorage(stage.spec, 512)
        collector = rv.Collector(stage, self.agent, storage)
        collector.reset(int(torch.randint(2**31, ())))
        best = -math.inf
        for _ in range(self.most_rounds):
            while not storage.full:
                collector.tick()
            rollout = storage.drain()
            metrics = self.learn([rollout])
            reward = float(rollout.steps.reward[rollout.valid].mean())
            if reward <= best:
                break
            best = reward
        return metrics | {"rehearsed_reward": reward}


def main() -> None:
    task = {"env_kwargs": {"action_space": Discrete(3)}, "max_episode_steps": 5}
    rv.train("dyna", Delayed, learner="ppo", flow=Rehearsal, steps=400, **task)


if __name__ == "__main__":
    main()

"""Your own flow, in the composable form: collect with a frozen policy, then take many gradient steps."""

from pathlib import Path

from gymnasium.spaces import Discrete

import reverie as rv
from reverie.testing import Delayed


class Rounds(rv.Flow):
    """For a system that can take a new policy only now and then."""

    def __init__(self, env: rv.Env, agent: rv.Agent, *, round_steps: int = 200, updates: int = 50) -> None:
        super().__init__(env, agent, rv.Replay(env.spec, capacity=10_000))
        self.round_steps = round_steps
        self.updates = updates
        # A public number goes into checkpoints, so a run resumes in the middle of a round.
        self.round_ends_at = round_steps

    def advance(self) -> dict[str, float] | None:
        while self.status.steps < self.round_ends_at:
            self.observe(self.collect())
            # The runner has something to do, such as saving. It calls again afterwards.
            if self.status.paused and self.status.steps < self.round_ends_at:
                return None
        self.round_ends_at += self.round_steps
        batch_size = self.agent.config.batch_size
        return self.learn(self.storage.sample(batch_size) for _ in range(self.updates))


def build(steps: int = 2_000, out: Path | None = None, **options: object) -> rv.Experiment:
    env = rv.make_env(Delayed, action_space=Discrete(3), num_envs=4)
    eval_env = rv.make_env(Delayed, action_space=Discrete(3))
    agent = rv.make_agent("dqn", env.spec, seed=0, hidden=(32, 32), lr=3e-3)
    flow = Rounds(env, agent)
    return rv.Experiment(env, agent, flow, eval_env=eval_env, steps=steps, out=out, **options)


def main() -> None:
    build().run()


if __name__ == "__main__":
    main()

"""A user's flow in the composable form. The first release stored `own/v1` from `build(out, stop_at(70))`."""

import reverie as rv


class WithProbe(rv.Flow):
    """Its attributes have names that Reverie's own flows use or once used."""

    def __init__(self, env, agent):
        super().__init__(env, agent, rv.Replay(env.spec, capacity=200))
        self.probe = rv.Collector(rv.make_env("gym/CartPole-v1"), agent, explore=False)
        self.demo_steps = 0
        self.hooks = []

    def advance(self):
        self.observe(self.collect())
        self.probe.tick()
        self.demo_steps += 1
        self.hooks = [self.demo_steps]
        return self.learn([self.storage.sample(4)]) if self.status.steps % 10 == 9 else None


def build(out, callback=lambda event: None, **options):
    env = rv.make_env("gym/CartPole-v1", num_envs=1)
    agent = rv.make_agent("dqn", env.spec, hidden=[4], capture=False)
    options |= {"steps": 120, "threads": 1, "log_every": 20, "callbacks": [callback]}
    return rv.Experiment(env, agent, WithProbe(env, agent), out=out, **options)

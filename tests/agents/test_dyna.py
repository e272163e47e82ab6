import pytest
import torch
from gymnasium.spaces import Box, MultiBinary

import reverie as rv
from tests.agents.batches import spec_of


def pendulum_flow(steps, **options):
    env = rv.make_env("Pendulum-v1")
    small = {
        "warmup_steps": 20,
        "updates_per_step": 0.1,
        "rollouts": 30,
        "horizon": 2,
        "model.fit_updates": 2,
    }
    flow = rv.DynaFlow(env, rv.make_agent("dyna", env.spec, **small | options))
    flow.status.pause_at = steps
    while flow.status.steps < steps:
        flow.advance()
    return flow


def test_imagined_steps_are_neither_counted_nor_normalised():
    flow = pendulum_flow(60, fit_every=20)
    assert len(flow.imagined) == 2 * 30 * 2
    assert flow.status.steps == len(flow.storage) == 60
    real = flow.storage.everything()
    seen = torch.cat([real.obs[:1], real.next_obs])
    normalizer = flow.agent.learner.inputs.converters[0].normalizer
    flow.finish()
    assert normalizer.count == 61
    torch.testing.assert_close(normalizer.mean, seen.mean(0))


def test_a_batch_holds_its_share_of_real_steps():
    flow = pendulum_flow(40, real_share=0.25, batch_size=40)
    assert torch.isin(flow.sample().reward, flow.storage.everything().reward).sum() == 10


def test_the_learner_follows_from_the_actions_and_takes_the_shared_options():
    assert isinstance(rv.make_agent("dyna", spec_of()).learner, rv.DQN)
    agent = rv.make_agent(
        "dyna", spec_of(Box(-1, 1, (1,))), gamma=0.5, lr=0.1, learner={"lr": 0.2, "tau": 0.3}
    )
    config = agent.learner.config
    assert isinstance(agent.learner, rv.SAC)
    assert (config.gamma, config.lr.start, config.tau) == (0.5, 0.2, 0.3)


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        (MultiBinary(2), {}, "no learner"),
        (None, {"learner": "ppo"}, "off-policy"),
        (None, {"learner.tua": 0.1}, "tua"),
    ],
)
def test_a_learner_that_cannot_work_is_refused(space, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.make_agent("dyna", spec_of(space), **options)

"""Your own agent: REINFORCE (Williams 1992), trained by the built-in on-policy flow."""

from itertools import pairwise
from typing import Any

import torch
from gymnasium.spaces import Discrete, flatdim
from torch import Tensor, nn
from torch.distributions import Categorical

import reverie as rv


class ReinforceConfig(rv.OnPolicyConfig):
    # With no help text, an option only gives an inherited one a new default.
    lr: rv.Schedule = rv.option(1e-2)
    hidden: tuple[int, ...] = rv.option((32,))
    rollout_steps: int = rv.option(256)
    entropy_bonus: float = rv.option(0.01, "Weight of the policy's entropy.", low=0)


class Reinforce(rv.Agent):
    """On-policy, for Discrete actions."""

    Config = ReinforceConfig
    action_spaces = (Discrete,)
    joint_actions = False
    default_num_envs = 4

    def __init__(self, spec: rv.Spec, config: ReinforceConfig | None = None) -> None:
        super().__init__(spec, config)
        self.first_action = int(spec.action_space.start)
        widths = [flatdim(self.inputs.space), *self.config.hidden]
        self.network = nn.Sequential(nn.Flatten())
        for before, after in pairwise(widths):
            self.network.extend([nn.Linear(before, after), nn.Tanh()])
        self.network.append(nn.Linear(widths[-1], int(spec.action_space.n)))
        self.optimizer = rv.Adam(self.parameters(), self.config.lr, max_grad_norm=self.config.max_grad_norm)

    def act(self, step: rv.Step, carry: Any, *, explore: bool) -> tuple[rv.Decision, Any]:
        logits = self.network(self.inputs(step.obs))
        choice = Categorical(logits=logits).sample() if explore else logits.argmax(1)
        return rv.Decision(choice + self.first_action), carry

    def update(self, batch: rv.Rollout) -> dict[str, Tensor]:
        steps = batch.steps
        rewards = self.rewards(steps.reward)
        # With no critic and a lambda of 1, an advantage is the discounted return.
        returns = rv.gae(rewards, steps.cont, torch.zeros_like(rewards), batch.valid, self.config.gamma, 1.0)
        returns = returns[batch.valid]
        # The decision in row k was made on the observation in row k-1.
        obs = steps.obs[:-1][batch.valid[1:]]
        choices = batch.decisions.action[batch.valid] - self.first_action
        policy = Categorical(logits=self.network(self.inputs(obs)))
        loss = -(policy.log_prob(choices) * (returns - returns.mean())).mean()
        entropy = policy.entropy().mean()
        self.optimizer.minimize(loss - self.config.entropy_bonus * entropy)
        return {"policy_loss": loss, "entropy": entropy}


def main() -> None:
    rv.train(Reinforce, "CartPole-v1", steps=12_000)


if __name__ == "__main__":
    main()

"""Your own model: the physics of a pendulum, with its two constants found from fifty real steps."""

import torch
from torch import Tensor

import reverie as rv

PERIOD = 0.05
TOP_SPEED = 8.0


class PendulumPhysics(rv.Model):
    """A step changes the spin by `gravity * sin(angle) + motor * torque`."""

    # The formulas hold at any angle and speed, so rollouts may leave the data.
    exact = True

    def __init__(self, spec: rv.Spec) -> None:
        super().__init__(spec)
        # A buffer goes into checkpoints and policy files.
        self.register_buffer("constants", torch.zeros(2))

    def fit(self, data: rv.Transitions) -> dict[str, float]:
        free = data.next_obs[:, 2].abs() < TOP_SPEED
        causes = torch.stack([data.obs[:, 1], data.action[:, 0]], dim=1)
        change = data.next_obs[:, 2:] - data.obs[:, 2:]
        self.constants.copy_(torch.linalg.lstsq(causes[free], change[free]).solution[:, 0])
        gravity, motor = self.constants.tolist()
        return {"gravity": gravity, "motor": motor}

    def predict(self, state: Tensor, action: Tensor) -> rv.Prediction:
        cos, sin, spin = state.unbind(1)
        gravity, motor = self.constants
        torque = action[:, 0]
        angle = torch.atan2(sin, cos)
        cost = angle.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + gravity * sin + motor * torque).clamp(-TOP_SPEED, TOP_SPEED)
        angle = angle + PERIOD * spin
        following = torch.stack([angle.cos(), angle.sin(), spin], dim=1)
        return rv.Prediction(state=following, reward=-cost, cont=torch.ones_like(cost))

    def learned_outcomes(self) -> set[str]:
        return {"dynamics"}


def main() -> None:
    rv.train("mpc", "Pendulum-v1", preset="none", model=PendulumPhysics, warmup_steps=50, steps=100)


if __name__ == "__main__":
    main()

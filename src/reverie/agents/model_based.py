"""What the agents that have a model share."""

from typing import Any, ClassVar

from reverie.agents.base import Agent
from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.parts import Part, part
from reverie.core.records import Spec, Step
from reverie.models import MODELS
from reverie.models.base import Model
from reverie.models.world import WorldModel

LEARNED = {"learned": None}


class ModelBasedConfig(Options):
    model: Part = part("ensemble", MODELS, "Predicts dynamics, reward and termination.")
    reward_fn: Part = part("learned", LEARNED, "A function of (obs, action, next_obs) that gives the reward.")
    termination_fn: Part = part("learned", LEARNED, "Likewise, whether next_obs is terminal.")
    fit_every: int = option(100, "Real steps between fits of the model.", low=1)
    fit_limit: int = option(
        100_000, "Real transitions shown to one fit; a sample once there are more.", low=1, high=2**24
    )
    divergence_margin: float = option(
        3.0, "Cut a rollout off once it leaves the data by this many times the data's range.", above=0
    )


class ModelBasedAgent(Agent):
    """An agent with a `world`: its model, with the supplied functions and the guard against divergence."""

    Config: ClassVar[Any] = ModelBasedConfig
    takes_images = False
    has_normalizers = False
    weight_roles: ClassVar = {"model": ("world",), "setting": ("planner",)}

    def __init__(self, spec: Spec, config: Any = None) -> None:
        super().__init__(spec, config)
        config = self.config
        model = config.model.build(spec)
        if not isinstance(model, Model):
            raise ReverieError(
                f"The model {config.model.name} is not a subclass of reverie.Model. "
                "For known dynamics, use model={'name': 'known', 'dynamics': your_function}."
            )
        if config.model.config_class is not None:
            # What the model chose for itself goes into the settings too.
            self.config = config.replace(model=config.model.as_table() | model.config.given)
        self.world = WorldModel(
            spec, model, config.reward_fn, config.termination_fn, config.divergence_margin
        )

    @property
    def model(self) -> Model:
        return self.world.model

    def as_world(self) -> WorldModel:
        """What `load_model` gives."""
        return self.world

    def update_normalizers(self, steps: Step) -> None:
        self.world.starts.observe(steps)

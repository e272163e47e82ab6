"""What the agents that have a model share."""

from typing import Any, ClassVar

from reverie.agents.base import Agent
from reverie.core.errors import ReverieError, warn
from reverie.core.options import Options, option
from reverie.core.parts import Part, part
from reverie.core.records import Metrics, Spec, Step, Transitions
from reverie.models import MODELS
from reverie.models.base import Model
from reverie.models.caution import Caution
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
    cautious: bool = option(False, "Keep to where the ensemble's members agree. It is the default offline.")


class ModelBasedAgent(Agent):
    """An agent with a `world`: its model, with the supplied functions and the guard against divergence."""

    Config: ClassVar[Any] = ModelBasedConfig
    takes_images = False
    has_normalizers = False
    weight_roles: ClassVar = {"model": ("world", "caution", "budget"), "setting": ("planner",)}
    offline_defaults: ClassVar[dict[str, Any]] = {}
    """The settings that differ with `flow="offline"`, in place of a preset."""
    caution: Caution | None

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
        if config.cautious and self.world.members == 1 and not model.exact:
            warn(f"The model {config.model.name} has one member, so cautious cannot keep it to its data.")
        is_cautious = config.cautious and self.world.members > 1
        self.register_module("caution", Caution(self.world) if is_cautious else None)

    def fit(self, data: Transitions) -> Metrics:
        metrics = self.world.fit(data)
        if self.caution is not None:
            self.caution.fit(data)
        return metrics

    @property
    def model(self) -> Model:
        return self.world.model

    def as_world(self) -> WorldModel:
        """What `load_model` gives."""
        return self.world

    def update_normalizers(self, steps: Step) -> None:
        self.world.starts.observe(steps)

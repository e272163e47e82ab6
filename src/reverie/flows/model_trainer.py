"""Fitting an agent's model to the real replay, and checking it first on the steps that are new to it."""

from dataclasses import replace
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from reverie.agents.model_based import ModelBasedAgent
from reverie.agents.modes import train_mode
from reverie.core import spaces, tree
from reverie.core.errors import ReverieError, warn
from reverie.core.protocols import State
from reverie.core.records import Metrics, Transitions
from reverie.core.seeding import forked
from reverie.core.state import attribute_state, load_attribute_state
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.models.audit import audit
from reverie.models.mask_predictor import MaskPredictor
from reverie.nets.outliers import LARGEST, believed_rewards, usual_range
from reverie.storage.replay import Replay

MOST_AUDITED_ROWS = 4096
# Of an action's standard deviation: what must be left once the observations have explained their part.
LEAST_FREE_FRACTION = 0.01


class ModelTrainer:
    def __init__(
        self, agent: ModelBasedAgent, replay: Replay, status: Status, is_offline: bool = False
    ) -> None:
        if not isinstance(replay, Replay):
            raise ReverieError(
                f"A model is fitted from a reverie.Replay or a subclass, not from a {type(replay).__name__}."
            )
        self._agent = agent
        self._replay = replay
        self._status = status
        self._is_offline = is_offline
        self.fits = 0
        self.fitted_at = 0
        self._next_fit_at = torch.tensor(0)
        self.audited_rows = torch.zeros_like(replay.written)
        self.deviation = torch.ones(0)
        """The standard deviation of each number of a real observation."""
        self.trace: dict[str, Any] = {}
        """What `model.png` shows."""
        self.mask_predictor: MaskPredictor | None = None
        """Built when the first masks turn up. A planner imagines no episodes, and needs none."""

    @property
    def next_fit_at(self) -> Tensor:
        """The step count at which a fit is due; 0 until the first. It is a tensor, for recorded loops."""
        return self._next_fit_at

    def fit(self) -> Metrics:
        metrics = self.audit()
        data = self._replay.everything(most=self._agent.config.fit_limit)
        data = without_outliers(data, self._replay.spec.observation_space)
        if not self.fits and (self._is_offline or self._agent.config.warmup_policy.source is not None):
            self._check_actions_vary(data)
        with train_mode(self._agent), torch.enable_grad():
            metrics |= self._agent.fit(data)
            if (budget := getattr(self._agent, "budget", None)) is not None:
                budget.fit(data, self._replay.spec.max_episode_steps or int(self._replay.episodes()[2].max()))
            if data.action_mask is not None and not self._agent.is_planner:
                self.mask_predictor = self.mask_predictor or self._new_mask_predictor()
                metrics["model_mask_error"] = self.mask_predictor.fit(data)
        deviation = tree.flatten_rows(data.obs).std(0, correction=0)
        self.deviation = torch.where(deviation > 0, deviation, 1.0)
        self.fits += 1
        self.fitted_at = self._status.steps
        self._schedule_fit()
        return metrics

    def _schedule_fit(self) -> None:
        self._next_fit_at.fill_(self.fitted_at + self._agent.config.fit_every if self.fits else 0)

    def audit(self) -> Metrics:
        """Score the model on the real steps since the last audit, which no fit has seen."""
        replay = self._replay
        new_rows = (replay.written - self.audited_rows).clamp(
            max=max(MOST_AUDITED_ROWS // len(replay.written), 2)
        )
        self.audited_rows.copy_(replay.written)
        if not self.fits or not new_rows.any():
            return {}
        with forked(replay.spec.device):
            found = audit(self._agent.world, replay.newest(new_rows), self.deviation)
        # A few last steps would make a poorer picture than the stretch before them.
        if found.trace and 2 * len(found.trace["errors"]) >= len(self.trace.get("errors", [])):
            self.trace = found.trace | {"steps": self.fitted_at}
        return found.metrics

    def _new_mask_predictor(self) -> MaskPredictor:
        return MaskPredictor(self._replay.spec).to(self._replay.spec.device)

    def _check_actions_vary(self, data: Transitions) -> None:
        """Actions that follow linearly from the observations leave their own effect unknown."""
        obs = functional.pad(tree.flatten_rows(data.obs), (0, 1), value=1.0).cpu().double()
        actions = tree.flatten_rows(data.action).cpu().double()
        if "dynamics" not in self._agent.world.learned_outcomes() or len(obs) < 2 * obs.shape[1]:
            return
        left = actions - obs @ torch.linalg.lstsq(obs, actions, driver="gelsd").solution
        if (left.std(0) <= LEAST_FREE_FRACTION * actions.std(0) + 1e-9).any():
            whose = "the demos" if self._is_offline else "warmup_policy"
            warn(
                f"The actions of {whose} follow from the observations, so the model cannot tell "
                "what they do. Add a little noise to them."
            )

    def starts(self, n: int, first_share: float = 0.0) -> Tree:
        """Real observations, none of them final, and `first_share` of them the first of an episode."""
        # The learner's priorities have no say.
        anywhere = self._replay.sample_evenly(n).obs
        if not first_share:
            return anywhere
        is_first = torch.arange(n, device=self._replay.spec.device) < round(n * first_share)
        return tree.select(is_first, self._agent.world.starts.sample(n), anywhere)

    def state_dict(self) -> State:
        return attribute_state(self)

    def load_state_dict(self, state: State) -> None:
        self.mask_predictor = self._new_mask_predictor() if state["mask_predictor"] else None
        load_attribute_state(self, state)
        self._schedule_fit()


def without_outliers(data: Transitions, observation_space: Space) -> Transitions:
    """Drops transitions with an outlying observation or reward. A terminal one stays, its reward clipped."""
    has_ended = data.cont[:, 0] == 0
    reward = believed_rewards(data.reward)
    is_usual = has_ended | (reward == data.reward)[:, 0]
    data = replace(data, reward=reward)
    for path, leaf in spaces.leaves(observation_space):
        # A byte cannot be large enough to do harm, and sorting every pixel would be slow.
        if isinstance(leaf, Box) and leaf.dtype.itemsize > 1:
            before, after = (tree.flatten_rows(spaces.at(obs, path)) for obs in (data.obs, data.next_obs))
            # A crash may end anywhere, and the model must learn of it.
            is_crash = has_ended & (after.abs() < LARGEST).all(1)
            is_usual &= _is_usual(before) & (_is_usual(after) | is_crash)
    if is_usual.any() and not is_usual.all():
        data = tree.take(data, is_usual.nonzero().squeeze(1))
    return data


def _is_usual(rows: Tensor) -> Tensor:
    low, high = usual_range(rows)
    return ((rows >= low) & (rows <= high)).all(1)

"""The public names."""

from reverie.agents.a2c import A2C, A2CConfig
from reverie.agents.base import Agent, AgentConfig, OffPolicyConfig, OnPolicyConfig
from reverie.agents.bc import BC, BCConfig
from reverie.agents.daac import DAAC, DAACConfig, DrDAAC, DrDAACConfig
from reverie.agents.ddpg import DDPG, TD3, TD3BC, DDPGConfig, DrQV2, DrQV2Config, TD3BCConfig, TD3Config
from reverie.agents.dqn import DQN, DQNConfig, Rainbow, RainbowConfig
from reverie.agents.dreamer import Dreamer, DreamerConfig
from reverie.agents.dyna import MBPO, METRPO, Dyna, DynaConfig, MBPOConfig, METRPOConfig
from reverie.agents.impala import IMPALA, IMPALAConfig
from reverie.agents.iql import IQL, IQLConfig
from reverie.agents.iqn import IQN, IQNConfig
from reverie.agents.mpc import ILQR, MPC, PETS, ILQRConfig, MPCConfig, PETSConfig
from reverie.agents.ppg import PPG, PPGConfig
from reverie.agents.ppo import PPO, DrAC, DrACConfig, PPOConfig
from reverie.agents.pqn import PQN, PQNConfig
from reverie.agents.sac import SAC, SACConfig
from reverie.agents.sac_discrete import SACDiscrete, SACDiscreteConfig
from reverie.agents.td_mpc2 import TDMPC2, TDMPC2Config
from reverie.agents.trpo import TRPO, TRPOConfig
from reverie.agents.xqc import XQC, XQCConfig
from reverie.analysis.comparison import Comparison
from reverie.analysis.match import Match, match
from reverie.analysis.output import compare
from reverie.analysis.statistics import (
    Estimate,
    aggregate,
    performance_profile,
    probability_of_improvement,
    sample_efficiency,
)
from reverie.api import estimate, evaluate, load, load_model, make_env, resume, train, train_seeds
from reverie.core.errors import ReverieError, ReverieWarning
from reverie.core.options import Options, option
from reverie.core.protocols import Env, Policy, Storage
from reverie.core.records import Decision, Moves, Prediction, Rollout, Spec, Step, Transitions
from reverie.core.returns import bootstrap, gae, n_step_return, vtrace
from reverie.core.schedules import Schedule
from reverie.core.status import Status
from reverie.deploy.export import Exported, export
from reverie.deploy.header import Footprint
from reverie.deploy.publish import push
from reverie.doctor.examination import diagnose
from reverie.doctor.verdicts import Finding
from reverie.envs.check import check_env
from reverie.envs.commands import EnvHandle
from reverie.experiment.events import Event
from reverie.experiment.experiment import Experiment, Run
from reverie.experiment.policy import TrainedPolicy
from reverie.experiment.recipe import make_agent
from reverie.explore.augmentation import Augmentation
from reverie.explore.intrinsic.base import Bonus, BonusConfig, Senses
from reverie.explore.noise import Noise
from reverie.flows.base import Flow
from reverie.flows.collector import Collector
from reverie.flows.distributed import Distributed
from reverie.flows.estimation import ValueEstimate
from reverie.flows.evaluation import Evaluation
from reverie.flows.model_flow import ModelFlow
from reverie.flows.off_policy import OffPolicy
from reverie.flows.on_policy import OnPolicy
from reverie.hub.entries import pull
from reverie.models.base import Model
from reverie.models.env import ModelEnv
from reverie.models.world import WorldModel
from reverie.monitor.trackers import Writer
from reverie.nets.action_values import QNetwork
from reverie.nets.distributions import Distribution
from reverie.nets.memory import Memory
from reverie.nets.networks import ActorCritic, TwinCritics
from reverie.nets.optim import Adam, Rate
from reverie.planners.base import Planner
from reverie.planners.lookahead import Lookahead
from reverie.planners.riccati import lqr
from reverie.storage.hindsight import Hindsight
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay
from reverie.storage.rollout import RolloutStorage
from reverie.sweep.entry import run_sweep

__all__ = [
    "A2C",
    "BC",
    "DAAC",
    "DDPG",
    "DQN",
    "ILQR",
    "IMPALA",
    "IQL",
    "IQN",
    "MBPO",
    "METRPO",
    "MPC",
    "PETS",
    "PPG",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TD3BC",
    "TDMPC2",
    "TRPO",
    "XQC",
    "A2CConfig",
    "ActorCritic",
    "Adam",
    "Agent",
    "AgentConfig",
    "Augmentation",
    "BCConfig",
    "Bonus",
    "BonusConfig",
    "Collector",
    "Comparison",
    "DAACConfig",
    "DDPGConfig",
    "DQNConfig",
    "Decision",
    "Distributed",
    "Distribution",
    "DrAC",
    "DrACConfig",
    "DrDAAC",
    "DrDAACConfig",
    "DrQV2",
    "DrQV2Config",
    "Dreamer",
    "DreamerConfig",
    "Dyna",
    "DynaConfig",
    "Env",
    "EnvHandle",
    "Estimate",
    "Evaluation",
    "Event",
    "Experiment",
    "Exported",
    "Finding",
    "Flow",
    "Footprint",
    "Hindsight",
    "ILQRConfig",
    "IMPALAConfig",
    "IQLConfig",
    "IQNConfig",
    "Lookahead",
    "MBPOConfig",
    "METRPOConfig",
    "MPCConfig",
    "Match",
    "Memory",
    "Model",
    "ModelEnv",
    "ModelFlow",
    "Moves",
    "Noise",
    "OffPolicy",
    "OffPolicyConfig",
    "OnPolicy",
    "OnPolicyConfig",
    "Options",
    "PETSConfig",
    "PPGConfig",
    "PPOConfig",
    "PQNConfig",
    "Planner",
    "Policy",
    "Prediction",
    "PrioritizedReplay",
    "QNetwork",
    "Rainbow",
    "RainbowConfig",
    "Rate",
    "Replay",
    "ReverieError",
    "ReverieWarning",
    "Rollout",
    "RolloutStorage",
    "Run",
    "SACConfig",
    "SACDiscrete",
    "SACDiscreteConfig",
    "Schedule",
    "Senses",
    "Spec",
    "Status",
    "Step",
    "Storage",
    "TD3BCConfig",
    "TD3Config",
    "TDMPC2Config",
    "TRPOConfig",
    "TrainedPolicy",
    "Transitions",
    "TwinCritics",
    "ValueEstimate",
    "WorldModel",
    "Writer",
    "XQCConfig",
    "aggregate",
    "bootstrap",
    "check_env",
    "compare",
    "diagnose",
    "estimate",
    "evaluate",
    "export",
    "gae",
    "load",
    "load_model",
    "lqr",
    "make_agent",
    "make_env",
    "match",
    "n_step_return",
    "option",
    "performance_profile",
    "probability_of_improvement",
    "pull",
    "push",
    "resume",
    "run_sweep",
    "sample_efficiency",
    "train",
    "train_seeds",
    "vtrace",
]

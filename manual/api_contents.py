"""The order of docs/api.md: each section's heading, its guide, and its names with their public members."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    heading: str
    guide: str
    names: dict[str, str]
    module: str = "reverie.public"


def functions(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "")


SECTIONS = [
    Section(
        "Training and using a policy",
        "See [Training](training.md), [Runs](runs.md) and [The doctor](doctor.md).",
        {
            **functions("train train_seeds run_sweep resume load load_model evaluate estimate"),
            "Run": "path policy summary",
            "TrainedPolicy": "predict player state_dict agent spec settings",
            "Evaluation": "returns lengths info mean std costs mean_cost capped opponent wins draws losses",
            "ValueEstimate": "estimated_return log_return estimated_cost log_cost outside_data leaves_data "
            "gamma horizon",
            "Event": "kind status metrics agent env eval_env log save stop",
            "EnvHandle": "call get set",
            "Status": "steps episodes updates seconds progress paused",
            **functions("match"),
            "Match": "players wins draws ratings intervals",
            **functions("diagnose"),
            "Finding": "name summary evidence advice",
            "ReverieError": "",
            "ReverieWarning": "",
        },
    ),
    Section(
        "Results and products",
        "See [Comparing results](results.md), [Exporting a policy](export.md) and [The hub](hub.md).",
        {
            **functions("compare aggregate performance_profile probability_of_improvement sample_efficiency"),
            "Comparison": "agents tasks per_task profiles improvement curves warnings as_dict",
            "Estimate": "value low high",
            **functions("export push pull"),
            "Exported": "path inputs outputs state_size error milliseconds footprint",
            "Footprint": "flash_bytes ram_bytes multiply_adds",
            "Writer": "open write close",
        },
    ),
    Section(
        "Composing a run",
        "See [Extending](extending.md#the-composable-form).",
        {**functions("make_env check_env make_agent"), "Experiment": "__init__ run"},
    ),
    Section(
        "Writing an agent",
        "See [Extending](extending.md#your-own-agent).",
        {
            "Agent": "__init__ act update initial spec config inputs rewards build_encoders "
            "build_distribution Config flow action_spaces joint_actions default_steps default_num_envs",
            "AgentConfig": "",
            "OnPolicyConfig": "",
            "OffPolicyConfig": "",
            "Options": "replace record check",
            **functions("option gae vtrace n_step_return bootstrap"),
            "Schedule": "__init__ __call__ parse",
            "Adam": "__init__ minimize",
            "Rate": "__init__ value",
        },
    ),
    Section(
        "Losses to replace",
        "See [Extending](extending.md#your-own-loss).",
        {
            "PPO": "compute_policy_loss compute_value_loss compute_invariance_loss",
            "SAC": "compute_next_value compute_critic_loss compute_actor_loss compute_temperature_loss",
            "DQN": "compute_q_loss compute_categorical_loss",
            "IQN": "compute_q_loss",
        },
    ),
    Section(
        "Records and protocols",
        "See [Architecture](architecture.md).",
        {
            "Spec": "observation_space action_space num_envs device frame_stack frame_padding "
            "action_history players info_keys summed_keys cost_key max_episode_steps goals",
            "Step": "obs reward cont first last ready info",
            "Decision": "__init__ action extras",
            "Rollout": "steps decisions valid",
            "Transitions": "obs action reward cont valid next_obs extras info cost action_mask "
            "next_action_mask weighted_mean",
            "Env": "spec reset step close",
            "Policy": "initial act",
            "Storage": "add",
        },
    ),
    Section(
        "Flows and storages",
        "See [Extending](extending.md#your-own-flow).",
        {
            "Flow": "__init__ advance collect observe learn finish status",
            "OnPolicy": "__init__",
            "OffPolicy": "__init__",
            "Distributed": "__init__",
            "Collector": "__init__ reset tick",
            "RolloutStorage": "__init__ full drain",
            "Replay": "__init__ sample sample_sequences everything",
            "PrioritizedReplay": "__init__ reprioritize",
            "Hindsight": "__init__",
        },
    ),
    Section(
        "Models and planners",
        "See [Model-based agents](model-based.md).",
        {
            "Model": "__init__ fit predict encode decode members predict_members exact learned_outcomes",
            "Prediction": "__init__ state reward cont",
            "WorldModel": "model as_env as_gymnasium",
            "ModelEnv": "__init__",
            "ModelFlow": "__init__ use_model",
            "Planner": "__init__ plan lookahead",
            "Lookahead": "world horizon width action returns",
            **functions("lqr"),
        },
    ),
    Section(
        "Base classes of parts",
        "See [Parts](parts.md) and [Exploration](exploration.md#your-own).",
        {
            "Distribution": "inputs width sample mode log_prob action kl choices masked",
            "Memory": "state_size forward project",
            "Noise": "__init__ forward initial",
            "Augmentation": "__init__ by_frame",
            "Bonus": "__init__ lifelong initial episodic learn observe",
            "BonusConfig": "",
            "Senses": "spec inputs actions",
            "Moves": "obs action next_obs",
            "ActorCritic": "",
            "QNetwork": "",
            "TwinCritics": "critic_count",
        },
    ),
    Section(
        "reverie.envs.atari",
        "See [Bare consoles](atari.md#bare-consoles).",
        {"Consoles": "__init__ minimal_actions act ram screen lives game_over reset save restore clone"},
        "reverie.envs.atari",
    ),
    Section(
        "reverie.testing",
        "See [Testing an agent](extending.md#testing-an-agent).",
        {
            **functions(
                "check_agent check_learning check_delayed_reward check_pixels check_memory check_value"
            ),
            **functions("check_seeding check_resume check_loading"),
            **dict.fromkeys(["Match", "Spot", "Delayed", "Recall", "Constant", "Pauses"], "__init__"),
        },
        "reverie.testing",
    ),
]

"""A Stable-Baselines3 model's networks and hyperparameters as our options."""

import re
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from reverie.core import spaces
from reverie.experiment.sb3.archive import Archive, class_name

ON_POLICY = ("ppo", "a2c")
ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "SiLU": "silu"}
EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
# Its replay buffer is not in the file, and a few rows are quickly overfitted.
WARMUP_STEPS = 2000
# In place of a schedule, which has as a rule fallen by then.
SETTLED_RATE = 1e-4
SAME_NAMES = (
    "gamma",
    "batch_size",
    "gae_lambda",
    "max_grad_norm",
    "normalize_advantage",
    "target_noise_clip",
)
OTHER_NAMES = {
    "learning_rate": "lr",
    "n_epochs": "epochs",
    "vf_coef": "value_weight",
    "policy_delay": "actor_every",
    "target_policy_noise": "target_noise",
    "exploration_final_eps": "epsilon",
    "target_update_interval": "target_every",
}


def is_image(leaf: Space) -> bool:
    """By Stable-Baselines3's rule."""
    is_bytes = isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3
    return is_bytes and (leaf.low == 0).all() and (leaf.high == 255).all()  # type: ignore[attr-defined]


def layers_under(archive: Archive, prefix: str) -> list[str]:
    """The linear layers of a `Sequential`, in order."""
    numbers = [
        found[1]
        for name in archive.weights
        if (found := re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.weight", name))
    ]
    return [f"{prefix}.{number}" for number in sorted(numbers, key=int)]


def actor_layers(archive: Archive) -> list[str]:
    if archive.agent in ON_POLICY:
        return [*layers_under(archive, "mlp_extractor.policy_net"), "action_net"]
    if archive.agent == "sac":
        return [*layers_under(archive, "actor.latent_pi"), "actor.mu"]
    return layers_under(archive, "q_net.q_net" if archive.agent == "dqn" else "actor.mu")


def widths_of(archive: Archive, layers: list[str]) -> list[int]:
    return [len(archive.weights[f"{name}.weight"]) for name in layers[:-1]]


def network_options(archive: Archive, vec_normalize: Any) -> dict[str, Any]:
    """Those that the weights depend on."""
    agent, keywords = archive.agent, archive.keywords
    _refuse_other_networks(archive)
    activation = class_name(keywords.get("activation_fn", "Tanh" if agent in ON_POLICY else "ReLU"))
    if activation not in (ACTIVATIONS if agent in ON_POLICY else ["ReLU"]):
        raise archive.refusal(f"its activation_fn is {activation}")
    features = {len(weight) for name, weight in archive.weights.items() if name.endswith(".linear.0.weight")}
    encoder: Any = "identity"
    if features:
        is_dict = any(".extractors." in name for name in archive.weights)
        encoder = {
            "name": "combined" if is_dict else "nature",
            "features": max(features),
        }
    options = {
        "hidden": widths_of(archive, actor_layers(archive)),
        "encoder": encoder,
        "normalize_obs": bool(vec_normalize) and vec_normalize.norm_obs,
        "normalize_reward": bool(vec_normalize) and vec_normalize.norm_reward,
    }
    options |= {"scale_images": False, "center_images": False}
    if agent in ON_POLICY:
        shares = bool(features) and keywords.get("share_features_extractor", True)
        return options | {
            "activation": ACTIVATIONS[activation],
            "network": "shared" if shares else "separate",
        }
    if agent == "dqn":
        return options | {"network": "single-q", "layer_norm": False, "dueling": False, "noisy": False}
    critics = "single-critic" if keywords.get("n_critics") == 1 else "twin-critics"
    return options | {"network": critics, "layer_norm": False, "shared_encoder": False}


def _refuse_other_networks(archive: Archive) -> None:
    keywords = archive.keywords
    extractor = str(keywords.get("features_extractor_class", ""))
    if extractor and not ("stable_baselines3." in extractor and class_name(extractor) in EXTRACTORS):
        raise archive.refusal(f"its features extractor is {class_name(extractor)}")
    if archive.data.get("use_sde") or keywords.get("use_sde"):
        raise archive.refusal("it has use_sde")
    if keywords.get("normalize_images") is False:
        raise archive.refusal("it has normalize_images=False")
    if any(".shared_net." in name for name in archive.weights):
        raise archive.refusal("its net_arch has layers that actor and critic share")


def learning_options(archive: Archive) -> dict[str, Any]:
    """With which it goes on as it did. What the file holds only pickled, as a schedule, is left out."""
    data, agent = archive.data, archive.agent
    numbers = {name: value for name, value in data.items() if isinstance(value, int | float)}
    options = {
        OTHER_NAMES.get(name, name): numbers[name] for name in (*SAME_NAMES, *OTHER_NAMES) if name in numbers
    }
    options.setdefault("lr", SETTLED_RATE)
    if "n_envs" in numbers:
        options["num_envs"] = numbers["n_envs"]
    if agent in ON_POLICY:
        if {"n_steps", "n_envs"} <= numbers.keys():
            options["rollout_steps"] = numbers["n_steps"] * numbers["n_envs"]
        options["entropy_bonus"] = numbers.get("ent_coef", 0.0)
        return options | ({"clip": clip} if (clip := _constant_clip(data)) else {})
    options |= {"n_step": numbers.get("n_steps", 1), "warmup_steps": WARMUP_STEPS}
    # Its train_freq is pickled, but its counters give the ratio.
    learned = numbers.get("num_timesteps", 0) - numbers.get("learning_starts", 0)
    if learned > 0 and numbers.get("_n_updates"):
        options["updates_per_step"] = float(f"{numbers['_n_updates'] / learned:.2g}")
    if agent == "sac":
        is_tuned = "log_ent_coef" in archive.variables
        temperature = archive.variables["log_ent_coef"].exp().item() if is_tuned else float(data["ent_coef"])
        options |= {"temperature": temperature, "tune_temperature": is_tuned}
    return options | ({"tau": numbers["tau"]} if agent != "dqn" and "tau" in numbers else {})


def _constant_clip(data: dict[str, Any]) -> float | None:
    text = str(data.get("clip_range", {}).get("value_schedule"))
    found = re.fullmatch(r"ConstantSchedule\(val=([\d.]+)\)", text)
    return float(found[1]) if found else None


def unreadable_options(archive: Archive) -> list[str]:
    """Those that the file holds only pickled, as a schedule or a NumPy number, by their names there."""
    data = archive.data
    names = (*SAME_NAMES, *OTHER_NAMES, "n_steps", "ent_coef", "tau", "action_noise")
    left = [name for name in names if isinstance(data.get(name), dict)]
    if "clip_range" in data and _constant_clip(data) is None:
        left.append("clip_range")
    buffer = data.get("replay_buffer_class") or {}
    return left + ["HerReplayBuffer"] * (".her." in str(buffer.get("__module__")))


def check_leaves(archive: Archive, observations: Space, ours_are_images: list[bool]) -> None:
    for (path, leaf), is_ours in zip(spaces.leaves(observations), ours_are_images, strict=True):
        if is_ours != is_image(leaf):
            name = spaces.label("its observation", path)
            raise archive.refusal(f"{name} is {leaf}, which only one of the two libraries takes for an image")

"""Each diagnosis fires on a run that was broken in that way, and none on a healthy one."""

import re

import pytest

import reverie as rv
from reverie.doctor.examination import CHECKS, examine
from tests.doctor.runs import (
    BROKEN,
    HEALTHY,
    KNOWN,
    PLANNER,
    POSITIONER,
    QUICK,
    SAMPLED,
    SMALL,
    TASKS,
    changes_in,
    each_run,
    follow,
    names,
    train,
)
from tests.experiment.helpers import summary
from tests.quick import long

seeds = pytest.mark.parametrize("seed", [0, *map(long, (1, 2, 3))])
# The option that undoes the damage. The others need a change to the env.
CURES = {
    "zero-reward": "--intrinsic rnd",
    "endless": "--intrinsic rnd",
    "mountain-car": "--intrinsic rnd",
    "sure-too-soon": "--lr 0.1",
    "no-discount": "--gamma 0.99",
    "no-clip": "--clip 0.2",
    "pinned": "--lr 0.03",
    "wide-noise": "--distribution.log-std -0.5",
    "huge": "--normalize-obs",
    "tiny": "--normalize-obs",
    "dark": "--scale-images",
    "no-speed": "--frame-stack 4",
    "delayed": "--action-history 4",
    "cue": "--memory gru",
    "twins": "--agent-ids",
    "slipping": "--model ensemble",
    "slow": "--workers 4",
    "own-encoder": "--capture true",
    "nan-loss": "--lr 1e+29",
}


def finding_of(runs, name, seed=0):
    (finding,) = [each for each in rv.diagnose(runs.get(name, seed)) if each.name == BROKEN[name][0]]
    return finding


def test_every_check_has_a_broken_run():
    assert {expected for name, (expected, *_) in BROKEN.items() if name in QUICK} == set(CHECKS)


@seeds
@each_run(BROKEN)
def test_a_broken_run_gets_its_finding_with_evidence_and_a_cure(name, seed, runs):
    finding = finding_of(runs, name, seed)
    assert re.search(r"step \d|\d steps", finding.evidence)
    changes = changes_in(finding.advice)
    assert CURES[name] in changes if name in CURES else not changes
    for change in changes:
        follow(runs.get(name, seed), change)
    assert str(finding) == f"{finding.summary} {finding.evidence} {finding.advice}"
    assert str(finding).isprintable()


@each_run(["zero-reward", "mountain-car", "huge", "tiny", "dark", "slow", "raises"])
def test_one_fault_gives_one_finding(name, runs):
    assert names(runs.get(name)) == [BROKEN[name][0]]


EVIDENCE = {
    "mountain-car": "was -1, and every episode returned -50.",
    "endless": "was 0, and no episode has ended.",
    # 5% of ln 2.
    "sure-too-soon": "the floor is 0.03466.",
    # A white pixel, divided by 255 twice.
    "dark": "larger than 0.003922 ",
    "nan-reward": "The env gave nan in its reward",
    "raises": r"RuntimeError: wheel\x1b[2J off",
}


@each_run(EVIDENCE)
def test_the_evidence_has_the_runs_own_numbers(name, runs):
    assert EVIDENCE[name] in finding_of(runs, name).evidence


@seeds
@each_run(HEALTHY)
def test_a_healthy_run_passes_every_check_that_applies(name, seed, runs):
    run = runs.get(name, seed)
    assert summary(run)["eval_return"] > HEALTHY[name][0]
    examination = examine(run)
    assert (examination.findings, examination.not_checked) == ([], {})


@pytest.mark.long
def test_a_solved_task_excuses_low_entropy(runs):
    assert "is low, but the run is not stuck" in examine(runs.get("solved")).passed["collapsed-entropy"]


def test_a_solved_task_excuses_actions_at_the_bounds(runs):
    assert "bounds, but the run is not stuck" in examine(runs.get("bang-bang")).passed["saturated-actions"]


@pytest.mark.long
def test_a_run_that_starts_solved_has_nothing_to_gain(runs, tmp_path):
    _, agent, env, options = HEALTHY["bang-bang"]
    train(tmp_path, agent, env, **options | {"steps": 1200, "init_from": runs.get("bang-bang")})
    assert "bounds, but the run is not stuck" in examine(tmp_path).passed["saturated-actions"]


def test_a_policy_that_never_fails_is_not_said_to_lack_a_reward(tmp_path):
    def balance(obs):
        return int(obs[2] + obs[3] > 0)

    options = {"steps": 1200, "warmup_steps": 1200, "max_episode_steps": 30, "eval_episodes": 0}
    train(tmp_path, "dqn", "CartPole-v1", warmup_policy=balance, **options)
    assert "warm start" in examine(tmp_path).not_checked["no-reward"]


@pytest.mark.parametrize("length", [4, 10**6])
@pytest.mark.parametrize("agent", ["a2c", "dqn"])
@pytest.mark.matrix(every=4)
def test_a_single_reward_is_a_reward(agent, length, tmp_path):
    options = {"num_envs": 1, "steps": 1100, "eval_episodes": 0, "hidden": [8]}
    rare = {"pays_at": 501, "length": length}
    train(tmp_path, agent, TASKS + "Rare", env_kwargs=rare, **options)
    assert "no-reward" in examine(tmp_path).passed
    assert names(tmp_path) == []


@pytest.mark.long
def test_a_reward_free_run_needs_no_reward(tmp_path):
    options = {"intrinsic": "rnd", "reward_free": True, "steps": 1200, "eval_episodes": 0}
    train(tmp_path, "dqn", TASKS + "Rare", **SMALL | options)
    examination = examine(tmp_path)
    assert examination.findings == []
    assert "no-reward" in examination.not_applicable
    assert "diverging-values" in examination.passed


@pytest.mark.parametrize("name", ["huge", "tiny"])
@pytest.mark.long
def test_normalising_cures_the_scale(name, tmp_path):
    _, agent, env, options = BROKEN[name]
    train(tmp_path, agent, env, eval_episodes=0, **options | {"normalize_obs": True})
    assert "badly-scaled-observations" in examine(tmp_path).passed


@pytest.mark.long
def test_bytes_of_an_image_are_not_large_numbers(tmp_path):
    train(tmp_path, "ppo", TASKS + "Pixels", eval_episodes=0, normalize_obs=False, **BROKEN["dark"][3])
    assert examine(tmp_path).passed["badly-scaled-observations"].endswith("as large as 1.")


@pytest.mark.long
def test_large_values_are_right_for_large_rewards(tmp_path):
    options = {"normalize_reward": False, "gamma": 0.9, "lr": 0.1, "target_every": 8, "steps": 1600}
    env_kwargs = {"action_space": rv.make_env("CartPole-v1").spec.action_space, "reward_scale": 400}
    train(tmp_path, "dqn", "reverie.testing:Match", env_kwargs=env_kwargs, **SMALL | options)
    # 100 a step, over 1 / (1 - 0.9) steps.
    assert examine(tmp_path).passed["diverging-values"].endswith("more than 1,000.")


@pytest.mark.long
def test_a_known_model_that_is_right_is_not_exploited(tmp_path):
    train(tmp_path, "mpc", TASKS + "Cart", eval_episodes=0, **PLANNER | KNOWN)
    assert "exploited-model" in examine(tmp_path).passed


@pytest.mark.long
def test_a_learned_model_with_too_little_data_is_caught_being_exploited(tmp_path):
    """Each fit errs in another way, so the run has good spells too."""

    def stop_once_caught(event):
        if "exploited-model" in names(tmp_path):
            event.stop()

    options = {"model": {"name": "mlp", "fit_updates": 20, "trend": False}, "fit_limit": 2, "steps": 4000}
    run = train(
        tmp_path, "mpc", TASKS + "Cart", callbacks=[stop_once_caught], eval_episodes=0, **PLANNER | options
    )
    assert run.summary["stopped_by"] == "callback"


@pytest.mark.long
def test_actors_that_wait_for_a_slow_env_are_the_bottleneck(tmp_path):
    options = {"actors": 1, "num_envs": 2, "rollout_steps": 32, "steps": 320, "eval_episodes": 0}
    train(tmp_path, "impala", TASKS + "Slow", **options)
    (finding,) = rv.diagnose(tmp_path)
    assert (finding.name, changes_in(finding.advice)) == ("slow-env", ["--actors 2"])


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (POSITIONER, {"frame_stack": 3, "action_history": 3}),
        *(
            long(env, {})
            for env in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1", "LunarLander-v3")
        ),
        *(
            long(env, {})
            for env in ("BipedalWalker-v3", "Hopper-v5", "Walker2d-v5", "Reacher-v5", "Pusher-v5")
        ),
    ],
)
def test_a_task_that_shows_its_state_needs_no_memory(env, options, tmp_path):
    train(tmp_path, "ppo", env, **SAMPLED | options)
    assert "needs-memory" in examine(tmp_path).passed

"""Each of the 57 games beside ale-py for 20,000 frames, in four streams of random actions that are held for
up to 1, 8, 32 and 128 frames. Both are reset at a game's end and every 3,000 frames. RAM, screen, reward,
lives and game over are compared on every frame. Then the env plays 500 steps of a first episode.
"""

import time

from benchmarks.oracle import compare, compare_envs
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE
from reverie.envs.atari.emulator.game import games

SEEDS = 4
FRAMES = 5000
RESET_EVERY = 3000
LONGEST_HOLDS = (1, 8, 32, 128)
ENV_STEPS = 500


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = []
    for game in games():
        bare = [_trial(game, seed, is_env=False) for seed in range(seeds)]
        for label, trials in [("Consoles", bare), ("atari/GAME", [_trial(game, 0, is_env=True)])]:
            arms.append(
                Arm(library=REVERIE, agent="random", env=game, label=label, settings={}, trials=trials)
            )
    return arms


def _trial(game: str, seed: int, is_env: bool) -> Trial:
    began = time.perf_counter()
    longest = LONGEST_HOLDS[seed % len(LONGEST_HOLDS)]
    result = (
        compare_envs(game, ENV_STEPS, seed) if is_env else compare(game, FRAMES, seed, RESET_EVERY, longest)
    )
    print(game, seed, result, flush=True)
    return Trial(
        seed=seed,
        steps=result.frames,
        seconds=round(time.perf_counter() - began, 1),
        reached=result.difference is None,
        measures={"resets": result.resets, "rewards": result.rewards},
    )


def report(arms: list[Arm]) -> str:
    lines = ["| Compared | Games | Frames | Resets | Rewards | Games that differed |", "|---" * 6 + "|"]
    for label in dict.fromkeys(arm.label for arm in arms):
        played = [arm for arm in arms if arm.label == label]
        trials = [trial for arm in played for trial in arm.trials]
        counts = [len(played), sum(trial.steps for trial in trials)]
        counts += [sum(trial.measures[name] for trial in trials) for name in ("resets", "rewards")]
        differed = [arm.env for arm in played if not all(trial.reached for trial in arm.trials)]
        cells = [f"`{label}`", *(f"{count:,}" for count in counts), ", ".join(differed) or "none"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)

"""What the manual's pages take as given, and the examples that the tests cannot run."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

# `make test` follows these, and `make test-long` all the others.
ALWAYS_FOLLOWED = ["README.md", "quickstart.md", "CONTRIBUTING.md", "from-sb3.md", "envs.md", "extending.md"]

# Python that runs before a page's examples, for what the page leaves to its reader.
GIVEN = {
    "plants.md": "from examples.real_plant import Kiln, write_log\nwrite_log('kiln.csv')",
    "model-based.md": """
from tests.manual.readers_own import Integrator as MyEnv, gentle
robot = gymnasium.make("Pendulum-v1", max_episode_steps=20)
""",
}
VARIABLES = {"SLURM_ARRAY_TASK_ID": "0"}

# By page: a piece of an example's text, and why it cannot run. It is still parsed, or compiled.
CANNOT_RUN = {
    "engines.md": {"bridge/11008": "It waits for a game engine in another terminal."},
    "gpu.md": {"--device cuda": "It needs a GPU."},
    "hub.md": {"hf://": "It needs an account at Hugging Face."},
    "simulators.md": {"mani_skill": "It needs ManiSkill, with a Vulkan driver. A long test has it."},
    "results.md": {"--log-to wandb": "It needs an account at Weights & Biases."},
}

# By command: the calls that would begin its work, once its words have been checked.
FIRST_WORK = {
    "train": ["reverie.api.launch", "reverie.api.launch_seeds"],
    "resume": ["reverie.experiment.launch.launch"],
    "eval": ["reverie.cli.eval.load_with_secrets"],
    "sweep": ["reverie.sweep.driver.Driver"],
    "hub": ["reverie.hub.entries.upload", "reverie.hub.entries.pull", "reverie.api.launch_seeds"],
}

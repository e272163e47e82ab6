"""Settings, the runner, and the files of a run."""

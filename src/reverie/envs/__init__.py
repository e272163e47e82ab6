"""Real environments behind the one batched `Env` interface."""

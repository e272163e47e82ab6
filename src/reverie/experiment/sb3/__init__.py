"""A Stable-Baselines3 `.zip` as one of our policies. Nothing in it is unpickled."""

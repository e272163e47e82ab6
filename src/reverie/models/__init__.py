"""Learned models of an env, and the `Env` that steps through one."""

"""Copies of an env in worker processes, which share their results with the learner through memory."""

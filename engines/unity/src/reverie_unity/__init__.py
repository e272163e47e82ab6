"""A relay from Unity ML-Agents to Reverie's bridge. It imports nothing from Reverie."""

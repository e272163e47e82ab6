"""What widens an agent's experience: noise on its actions, and augmentations of what it learns from."""

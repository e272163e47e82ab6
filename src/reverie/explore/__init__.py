"""Exploration noise, intrinsic rewards and data augmentation."""

"""Recipes and Hydra groups."""

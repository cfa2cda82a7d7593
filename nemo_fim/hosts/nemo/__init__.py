"""Puts the dataset into NeMo 2.4's Hydra trainer."""

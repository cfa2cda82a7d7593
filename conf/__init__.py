"""Recipes and Hydra groups. Installed as nemo_fim.conf."""

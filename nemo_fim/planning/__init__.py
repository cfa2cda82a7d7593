"""Estimates the memory and time of a run from its config."""

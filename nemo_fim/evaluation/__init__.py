"""Scores infilling, and general ability beside it."""

"""Datasets that serve the transform to trainers."""

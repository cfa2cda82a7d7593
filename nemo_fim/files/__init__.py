"""Plumbing for files: reading them over a network, reading tables, and writing them whole."""

"""Corpora on disk: reading, checking and making them."""

"""Adapters to trainers. Nothing outside this package patches another library."""

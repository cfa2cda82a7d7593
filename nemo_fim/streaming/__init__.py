"""Serves the transform from unindexed sources, with no NeMo or megatron-core. Start with stream.py."""

"""The fill-in-the-middle transform: pure functions of ids, settings and a key. Start with transform.py."""

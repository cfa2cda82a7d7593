"""Stand-ins that let NeMo's trainer run with no GPU, for tests and the demo."""

"""Shows and audits the samples that a dataset serves."""

"""TEMPORARY."""

from nemo_fim.hosts.nemo.composing import compose_job as compose_job

"""The GPU recipes, run on the CPU with Transformer Engine's own Python. `scripts/matrix.sh gpu-rehearsal` runs them."""

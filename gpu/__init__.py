"""Correctness checks and benchmarks that need a GPU. Run `python -m gpu` in the repository root."""

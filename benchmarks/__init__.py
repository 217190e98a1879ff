"""Benchmarks of lit_seq against baseline libraries. Run them with ``python -m benchmarks``."""

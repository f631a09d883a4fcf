"""Benchmarks of mixtures of experts and their cache."""

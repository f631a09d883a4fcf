"""Benchmarks of prefill and decoding."""

"""Benchmarks of the speed and quality of weight formats."""

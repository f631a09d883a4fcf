"""Benchmarks of the drive's read engine and of the cost model."""

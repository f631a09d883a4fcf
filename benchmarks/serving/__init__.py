"""Benchmarks of long contexts, batches, the server and chat templates."""

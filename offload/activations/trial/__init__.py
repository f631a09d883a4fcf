"""Runs a decoder's own code without data, to learn what it allocates."""

"""Measurements of the machine's rates, and their cache."""

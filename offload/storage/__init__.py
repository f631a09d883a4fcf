"""Bytes at rest: checkpoint indexes, the Hub, direct reads and scratch files."""

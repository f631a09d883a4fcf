"""Traces a decoding step once, and replays it for each token."""

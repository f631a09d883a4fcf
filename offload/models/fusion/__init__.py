"""Runs a step of decoding as a recorded program, rather than as Python."""

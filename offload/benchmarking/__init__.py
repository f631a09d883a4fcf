"""Timed runs of offload and its peers, each in a process of its own."""

"""The chat of `offload run`."""

"""Finds a model's weights, experts and attention, and runs the layers that offload takes over."""

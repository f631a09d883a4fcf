"""Weights that are quantized or bundled once, into offload's cache."""

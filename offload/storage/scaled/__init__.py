"""Quantized safetensors checkpoints, whose scales lie apart from their weights."""

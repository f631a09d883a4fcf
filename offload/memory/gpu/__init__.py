"""Weights in VRAM, and the buffers through which data crosses to the GPU."""

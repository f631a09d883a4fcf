"""Arithmetic on weights as they are stored: native kernels and their torch reference."""

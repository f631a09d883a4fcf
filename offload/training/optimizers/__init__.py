"""Optimizers whose large tensors are paged, and updated just before their next use."""

"""Runs one operation on the CPU and the GPU together, and plans how to divide it."""

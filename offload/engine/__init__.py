"""Runs a loaded model's passes within the budget, and keeps its statistics."""

"""Budgets, arenas, residency and the hardware probe. Nothing here knows what bytes mean."""

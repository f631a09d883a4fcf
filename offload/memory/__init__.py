"""Budgets, and which bytes are kept in which tier. Nothing here knows what the bytes mean."""

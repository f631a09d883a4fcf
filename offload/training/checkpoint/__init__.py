"""Saves a training run while it goes on, and resumes it."""

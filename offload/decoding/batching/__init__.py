"""Continuous batching: requests join and leave between passes, and share each weight read."""

"""Turning prompts into streamed text."""

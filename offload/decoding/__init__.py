"""Runs a model on prompts and texts: conversations, batches, calibration and perplexity."""

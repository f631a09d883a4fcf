"""Several tokens from one pass over the weights."""

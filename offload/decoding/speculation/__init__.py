"""Speculative decoding, which gets several tokens from one pass over the weights."""

"""The formats in which weights are stored: each one's block, decoder and encoder."""

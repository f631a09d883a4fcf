"""Turns logits into a reply: chooses each token, within a grammar if there is one, and reads it."""

"""From logits to a reply: the choice of each token, and what its text means."""

"""Feed-forward blocks by the neuron: which ones a token needs, and fetching only those."""

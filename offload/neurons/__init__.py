"""Skipping the neurons of feed-forward blocks whose real activations are small.

`ProfiledModel` joins a model's blocks with their profile, and `SparseBlocks` describes them to the
weight inventory. Once the model is loaded, `NeuronCalls` runs them.
"""

"""Feed-forward blocks by the neuron: which ones a token needs, and fetching only those.

`Bundler` lays the blocks out, and `BundledBlocks` describes them to the weight inventory. Once
loaded, a `Gatherer` holds the cold neurons' cache, and `NeuronCalls` runs the blocks.
"""

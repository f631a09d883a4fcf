"""The interface to a GPU, and one module for each kind of GPU."""

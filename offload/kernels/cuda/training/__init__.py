"""The kernels that train a layer of experts."""

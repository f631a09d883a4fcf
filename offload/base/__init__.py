"""Errors, sizes and the native core: what every other folder may use."""

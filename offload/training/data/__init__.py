"""Reads data files into rows, rows into samples, and samples into tokenized examples."""

"""Writes an adapter or a tuned model as a GGUF file, for llama.cpp."""

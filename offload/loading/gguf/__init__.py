"""Opens a GGUF file as a transformers model, with its tokenizer."""

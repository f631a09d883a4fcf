"""A GGUF file as a transformers model: its config, its tokenizer and its tensors' names."""

"""What differs between GGUF architectures: the keys that make up the config, the names of the
tensors, and what llama.cpp's converter did to them."""

"""A GGUF model with its vision projector, which llama.cpp keeps in an mmproj file."""

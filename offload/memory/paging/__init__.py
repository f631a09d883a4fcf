"""Pages that change, such as training state and KV blocks, in VRAM, in RAM or on a drive."""

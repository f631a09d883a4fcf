"""Scripts that write large models to measure."""

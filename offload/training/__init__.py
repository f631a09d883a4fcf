"""Fine-tuning: training passes, the optimizer, adapters, checkpoints and data."""

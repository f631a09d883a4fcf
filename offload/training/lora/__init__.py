"""The LoRA adapters that `offload finetune` trains: new ones, and stored ones."""

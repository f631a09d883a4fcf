"""Every patch of transformers, PEFT and TRL, and every use of their private names."""

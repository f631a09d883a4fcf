"""The adapter between transformers and the runtime."""

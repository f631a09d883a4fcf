"""Cache layers that grow in place, and KV blocks that move down the tiers."""

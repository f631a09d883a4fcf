"""The CXL tier: its budget, and the address ranges that lie on it."""

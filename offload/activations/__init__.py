"""How much memory a pass needs besides weights, and claiming it before the pass runs."""

"""The cost model and the planner."""

"""The cost model, the planner and the scheduler. They see a model only as sizes."""

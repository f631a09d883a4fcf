"""From a checkpoint's name to a running model, in three steps: inspect, plan and load."""

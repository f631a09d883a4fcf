"""Training on rows that hold several sequences end to end, none of which sees another."""

"""Long checks of answers, budgets, leaks and crash recovery."""

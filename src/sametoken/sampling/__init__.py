"""The rules by which one sequence chooses its tokens."""

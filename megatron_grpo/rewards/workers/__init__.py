"""The processes that run reward functions, and how a function is called there."""

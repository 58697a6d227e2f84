"""Finding, copying and running the user's Python code."""

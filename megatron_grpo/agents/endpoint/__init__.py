"""The API server that a user's agent function calls."""

"""Episodes of several calls: tools, environments, and the user's own agent behind an OpenAI-compatible endpoint."""

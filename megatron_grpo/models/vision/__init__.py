"""Images in a model: its tower, and the placing of what that computes."""

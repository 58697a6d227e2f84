"""The processes in which a user's tools, environments and agent functions run."""

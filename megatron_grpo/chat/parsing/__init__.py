"""From a sampled reply to its reasoning, its text and its tool calls."""

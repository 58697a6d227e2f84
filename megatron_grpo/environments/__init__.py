"""Agent functions that play other frameworks' environments. Each module needs its framework installed."""

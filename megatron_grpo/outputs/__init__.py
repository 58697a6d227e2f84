"""A run's folder: everything that is written there, and the reader of its logs."""

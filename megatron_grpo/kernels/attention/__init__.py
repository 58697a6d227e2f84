"""Attention over a forest of shared prefixes, for training, prefill and decoding."""

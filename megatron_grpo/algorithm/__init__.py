"""Objectives, the loss reducer and the learning rate, in pure torch."""

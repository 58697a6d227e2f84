"""The schema, in a module for each part of a config."""

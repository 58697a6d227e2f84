"""The built-in `judge`, which asks a model behind a URL."""

"""A layer's other steps: products, norms, activations and experts."""

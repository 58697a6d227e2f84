"""A Hugging Face model's files, and the tensors in them."""

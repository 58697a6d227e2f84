"""The second computation that `verify` compares with: transformers' own layers, on one device."""

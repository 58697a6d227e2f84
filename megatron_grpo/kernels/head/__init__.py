"""The output head: log-probs, the loss and sampling, without the full logits."""

"""Attention sinks: a logit for each head, which joins each query's softmax and has no value.

Given the output and log-sum-exp that include the sinks, a kernel's backward is right for queries, keys and values.
"""

import torch


def join_sinks(logsumexp: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """`logsumexp` is [..., heads, queries]."""
    return torch.logaddexp(logsumexp, sinks.to(logsumexp.dtype)[:, None])


def share_of_keys(logsumexp: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """What the sinks leave of each softmax, from the log-sum-exp of the keys alone."""
    return (logsumexp - sinks[:, None]).sigmoid()


def sinks_gradient(
    grad_output: torch.Tensor, output: torch.Tensor, logsumexp: torch.Tensor, sinks: torch.Tensor
) -> torch.Tensor:
    """The outputs are [heads, queries, dim]. They and `logsumexp` include the sinks."""
    pull = (grad_output.to(logsumexp.dtype) * output).sum(2)
    return -((sinks[:, None] - logsumexp).exp() * pull).sum(1).to(sinks.dtype)

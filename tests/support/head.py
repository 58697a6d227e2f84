"""Inputs of the fused head, and its float64 reference."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Watch(TorchDispatchMode):
    """The largest tensor that any operation makes, and the multiplications in matrix products."""

    largest = products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            self.largest = max(self.largest, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
        if "mm" in function.__name__:
            self.products += args[-2].numel() * args[-1].shape[1]
        return result


def inputs(tokens, width, vocab, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    hidden, weight = normal(tokens, width).to(dtype), (normal(vocab, width) / width**0.5).to(dtype)
    targets = torch.randint(vocab, (tokens,), generator=generator)
    return hidden.requires_grad_(), weight.requires_grad_(), targets, normal(tokens), normal(tokens).abs()


def capped(logits, cap):
    return cap * (logits / cap).tanh() if cap else logits


def exact(hidden, weight, targets, temperature=1.0, cap=None):
    leaves = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    distribution = torch.distributions.Categorical(logits=capped(leaves[0] @ leaves[1].T, cap) / temperature)
    return leaves, distribution.log_prob(targets), distribution.entropy()


def assert_gradients_close(actual, expected, limit):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.grad - theirs.grad).norm() <= limit * theirs.grad.norm()

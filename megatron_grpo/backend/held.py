"""What a held prefix leaves for the micro-batches that continue it, and the gradients that they give back.

Autograd sees two separate graphs. A reader's backward pass adds to a float32 sum here, and the prefix's own, which runs
after the last reader's, takes that sum. So neither side needs to know whether the other recomputes.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from megatron_grpo.kernels.host_copies import HostCopy, HostPool


class HeldPrefix:
    """Its tensors in one pipeline chunk, by any name. With a `host`, they and their gradients wait there."""

    def __init__(self, exits: Sequence[int], host: HostPool | None) -> None:
        self.exits, self._host = exits, host
        self._values: dict[Hashable, torch.Tensor | HostCopy] = {}
        self._gradients: dict[Hashable, torch.Tensor | HostCopy] = {}

    def keep(self, name: Hashable, tensor: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
        """Keep the tensor, and return `carrier`, whose backward pass gives the tensor its readers' gradients."""
        if name not in self._values:  # or this is a recomputation
            self._values[name] = self._stored(tensor.detach())
        return _Kept.apply(carrier, tensor, self, name) if torch.is_grad_enabled() else carrier

    def read(self, name: Hashable, anchor: torch.Tensor) -> torch.Tensor:
        """Return a kept tensor. `anchor` is any of the reader's own that has a gradient, so that this gets one too."""
        return _Read.apply(anchor, _fetched(self._values[name]), self, name)

    def add_gradient(self, name: Hashable, gradient: torch.Tensor) -> None:
        total = self._gradients.pop(name, None)
        total = gradient.to(torch.float32, copy=True) if total is None else _fetched(total).add_(gradient)
        self._gradients[name] = self._stored(total)

    def release(self, name: Hashable) -> torch.Tensor | None:
        """Forget the tensor, and return the sum of its gradients."""
        del self._values[name]
        return _fetched(self._gradients.pop(name)) if name in self._gradients else None

    def _stored(self, tensor: torch.Tensor) -> torch.Tensor | HostCopy:
        return self._host.store(tensor) if self._host else tensor


def _fetched(stored: torch.Tensor | HostCopy) -> torch.Tensor:
    return stored.fetch() if isinstance(stored, HostCopy) else stored


class _Kept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: torch.Tensor, tensor: torch.Tensor, prefix: HeldPrefix, name: Hashable) -> Any:
        ctx.prefix, ctx.key = prefix, name
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, ctx.prefix.release(ctx.key), None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor, prefix: HeldPrefix, name: Hashable) -> Any:
        ctx.prefix, ctx.key = prefix, name
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ctx.prefix.add_gradient(ctx.key, grad)
        return None, None, None, None

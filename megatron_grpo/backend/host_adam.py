"""AdamW whose master weights and moments live on the host, and pass through the device a block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.adamw import adamw

from megatron_grpo.kernels.transfers import host_buffers

_BLOCK = 1 << 24  # elements, so a step borrows 192 MiB of the device


@dataclass(frozen=True)
class HostSlice:
    """The elements of one parameter that this rank updates. All tensors are flat."""

    weights: torch.Tensor  # the model's own
    gradient: torch.Tensor
    master: torch.Tensor  # on the host; in a float32 run, the same memory as `weights`
    settings: dict[str, Any]  # its group in Megatron's optimizer


def move_to_host(masters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return copies on the host. The originals remain, emptied, because Megatron attaches the gradients to them."""
    copies = host_buffers(masters)
    for copy, master in zip(copies, masters, strict=True):
        copy.copy_(master)
        master.untyped_storage().resize_(0)
    return copies


class HostAdam:
    def __init__(self, slices: Sequence[HostSlice]) -> None:
        self._slices = slices
        self.updates = 0
        self.masters = [each.master for each in slices]
        means, squares = (host_buffers([each.gradient for each in slices]) for _ in range(2))
        self.states = [{"exp_avg": mean, "exp_avg_sq": square} for mean, square in zip(means, squares, strict=True)]

    def step(self) -> None:
        """Update this rank's slices of the model's weights."""
        self.updates += 1
        for each, state in zip(self._slices, self.states, strict=True):
            tensors = each.weights, each.gradient, each.master, state["exp_avg"], state["exp_avg_sq"]
            for weights, gradient, *kept in zip(*(tensor.split(_BLOCK) for tensor in tensors), strict=True):
                borrowed = [tensor.to(weights.device, non_blocking=True, copy=True) for tensor in kept]
                self._update(borrowed, gradient, each.settings)
                weights.copy_(borrowed[0])
                for tensor, result in zip(kept, borrowed, strict=True):
                    tensor.copy_(result, non_blocking=True)
        if self._slices and self._slices[0].weights.is_cuda:
            torch.cuda.synchronize()  # a checkpoint may read the host's tensors next

    def _update(self, state: list[torch.Tensor], gradient: torch.Tensor, settings: dict[str, Any]) -> None:
        master, mean, square = state
        earlier_updates = master.new_full((), self.updates - 1)
        adamw(
            *([master], [gradient], [mean], [square], [], [earlier_updates]),
            beta1=settings["betas"][0],
            beta2=settings["betas"][1],
            lr=settings["lr"],
            weight_decay=settings["weight_decay"],
            eps=settings["eps"],
            fused=True,
            amsgrad=False,
            maximize=False,
        )

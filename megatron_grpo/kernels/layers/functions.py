"""The layers' kernels, as functions with gradients."""

from dataclasses import dataclass
from typing import Any

import torch

from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.layers.elementwise import SWIGLU, Gating


def swiglu(
    projected: torch.Tensor, scales: torch.Tensor | None, kernels: Kernels, gating: Gating = SWIGLU
) -> torch.Tensor:
    """Apply `gating` to [rows, gate and up], times each row's float32 scale. Backward keeps only the inputs."""
    if not torch.is_grad_enabled():  # decoding feels the overhead of a Function
        return kernels.swiglu(projected, scales, gating)
    return _SwiGlu.apply(projected, scales, kernels, gating)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projected: torch.Tensor, scales: torch.Tensor | None, kernels: Kernels, gating: Gating
    ) -> torch.Tensor:
        ctx.save_for_backward(projected, scales)
        ctx.kernels, ctx.gating = kernels, gating
        return kernels.swiglu(projected, scales, gating)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return *ctx.kernels.swiglu_gradients(grad, *ctx.saved_tensors, ctx.gating), None, None


@dataclass(frozen=True)
class Grouping:
    """A row for each choice that a token made, sorted by the chosen group."""

    choices: torch.Tensor  # [rows], each row's place among the flattened choices
    tokens: torch.Tensor  # [rows], each row's token
    places: torch.Tensor  # [tokens, choices of each], their rows
    ends: torch.Tensor  # int32 [groups], where each group's rows end
    kernels: Kernels

    @classmethod
    def of(cls, chosen: torch.Tensor, groups: int, kernels: Kernels) -> "Grouping":
        """Sort `chosen` [tokens, choices of each]. Nothing here waits for the device, as `bincount` would."""
        in_order, choices = chosen.flatten().int().sort(stable=True)
        each_group = torch.arange(groups, dtype=torch.int32, device=chosen.device)
        ends = torch.searchsorted(in_order, each_group, right=True, out_int32=True)
        places = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=chosen.device))
        return cls(choices, choices // chosen.shape[1], places.view(chosen.shape), ends, kernels)

    def permute(self, hidden: torch.Tensor) -> torch.Tensor:
        """Copy each token of [tokens, H] to its rows, as [rows, H]."""
        return _Permute.apply(hidden, self)

    def permute_gates(self, gates: torch.Tensor) -> torch.Tensor:
        """Put a number for each choice into the order of the rows."""
        return gates.flatten().gather(0, self.choices)

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        """Sum each token's rows of [rows, H], as [tokens, H]."""
        return _Combine.apply(rows, self)


class _Permute(torch.autograd.Function):
    """Autograd's own backward would add a token's rows with atomics, rounding after each."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, grouping: Grouping) -> torch.Tensor:
        ctx.grouping = grouping
        return hidden.index_select(0, grouping.tokens)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.grouping.combine(grad), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, grouping: Grouping) -> torch.Tensor:
        ctx.grouping = grouping
        return grouping.kernels.sum_rows(rows, grouping.places)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.grouping.permute(grad), None

"""Our own products with weights, whose gradients go straight into Megatron's float32 buffers.

Autograd would round each micro-batch's weight gradient to bfloat16, and then take another pass to add it.
"""

from typing import Any

import torch

from megatron_grpo.kernels.layer_functions import Grouping
from megatron_grpo.kernels.products import add_product_, product
from megatron_grpo.models.layers.site import Unstack


def float32_linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """rows @ weight.T, in float32."""
    return _Float32Linear.apply(rows, weight)


def grouped_linear(rows: torch.Tensor, weight: torch.Tensor, unstack: Unstack, grouping: Grouping) -> torch.Tensor:
    """Each row through its group's linear layer."""
    return _GroupedLinear.apply(rows, weight, unstack, grouping)


def report_in_backward(carrier: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Passes `carrier` through. Its backward tells an overlapped reduction that the weight's buffer is filled."""
    return _Report.apply(carrier, weight)


def gradient_buffer(weight: torch.Tensor) -> torch.Tensor:
    return vars(weight)["main_grad"]


def _already_added(weight: torch.Tensor) -> torch.Tensor:
    """Megatron's hook wants a gradient from autograd, and with this mark ignores its values."""
    vars(weight)["grad_added_to_main_grad"] = True
    return torch.empty_like(weight)


class _Float32Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows)
        ctx.weight = weight
        return product(rows, weight.T, rows.new_empty(len(rows), len(weight), dtype=torch.float32))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (rows,), weight = ctx.saved_tensors, ctx.weight
        grad = grad.to(rows.dtype)
        add_product_(gradient_buffer(weight), grad.T, rows)
        return grad @ weight, _already_added(weight)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, unstack: Unstack, grouping: Grouping
    ) -> torch.Tensor:
        ctx.save_for_backward(rows)
        ctx.others = weight, unstack, grouping
        return grouping.kernels.grouped_product(rows, unstack(weight).mT, grouping.ends)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (rows,), (weight, unstack, grouping) = ctx.saved_tensors, ctx.others
        grouping.kernels.add_grouped_product_(unstack(gradient_buffer(weight)), grad, rows, grouping.ends)
        grad_rows = grouping.kernels.grouped_product(grad, unstack(weight), grouping.ends)
        return grad_rows, _already_added(weight), None, None


class _Report(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.weight = weight
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # Zeros, and no mark: a tied embedding adds its own gradient to these.
        return grad, torch.zeros_like(ctx.weight)

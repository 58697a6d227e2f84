"""Our own products with weights, whose gradients go straight into Megatron's float32 buffers.

Autograd would round each micro-batch's weight gradient to bfloat16, and then take another pass to add it.
A frozen weight gets none, and its input is not kept. Backward dequantizes a packed one again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.layers.functions import Grouping
from megatron_grpo.kernels.layers.linear import add_product_
from megatron_grpo.kernels.layers.packed import Packed

# From a parameter, or its gradient buffer, to a view of it as [experts, outputs, inputs].
Unstack = Callable[[torch.Tensor], torch.Tensor]


def linear(
    rows: torch.Tensor, weight: torch.Tensor | Packed, bias: torch.Tensor | None, dtype: torch.dtype, kernels: Kernels
) -> torch.Tensor:
    """Compute `Kernels.linear`, with gradients."""
    is_packed = isinstance(weight, Packed)
    if not torch.is_grad_enabled():  # decoding feels the overhead of a Function
        return (kernels.packed_linear if is_packed else kernels.linear)(rows, weight, bias, dtype)
    return (_PackedLinear if is_packed else _Linear).apply(rows, weight, bias, dtype, kernels)


def grouped_linear(
    rows: torch.Tensor, weight: torch.Tensor | Packed, unstack: Unstack, grouping: Grouping
) -> torch.Tensor:
    """Pass each row through its group's linear layer. A packed weight is a stack already."""
    if isinstance(weight, Packed):
        return _PackedGroupedLinear.apply(rows, weight, grouping)
    return _GroupedLinear.apply(rows, weight, unstack, grouping)


def look_up(ids: torch.Tensor, weight: torch.Tensor, fixed_id: int | None) -> torch.Tensor:
    """Return the weight's rows. That of `fixed_id` gets no gradient, like an embedding's `padding_idx`."""
    return _LookUp.apply(ids, weight, fixed_id)


def add_to_columns(
    output: torch.Tensor,
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    firsts: Sequence[int],
    kernels: Kernels,
) -> torch.Tensor:
    """Return `output` with each input @ weight.T added, from that input's column in `firsts` on."""
    return _AddToColumns.apply(output, firsts, kernels, *inputs, *weights)


def mark_gradient_ready(carrier: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Passes `carrier` through. Its backward tells an overlapped reduction that the weight's buffer is filled."""
    return _MarkGradientReady.apply(carrier, weight)


def gradient_buffer(weight: torch.Tensor) -> torch.Tensor:
    return vars(weight)["main_grad"]


def _already_added(weight: torch.Tensor) -> torch.Tensor:
    """Return a dummy gradient, as Megatron's hook wants one from autograd, and mark it to be ignored."""
    vars(weight)["grad_added_to_main_grad"] = True
    return torch.empty_like(weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        kernels: Kernels,
    ) -> torch.Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight = weight
        return kernels.linear(rows, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (rows,), weight = ctx.saved_tensors, ctx.weight
        grad = grad.to(weight.dtype)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        if rows is not None:
            add_product_(gradient_buffer(weight), grad.T, rows)
        return grad @ weight, None if rows is None else _already_added(weight), grad_bias, None, None


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, unstack: Unstack, grouping: Grouping
    ) -> torch.Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.others = weight, unstack, grouping
        return grouping.kernels.grouped_product(rows, unstack(weight).mT, grouping.ends)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (rows,), (weight, unstack, grouping) = ctx.saved_tensors, ctx.others
        grad_rows = grouping.kernels.grouped_product(grad, unstack(weight), grouping.ends)
        if rows is None:
            return grad_rows, None, None, None
        grouping.kernels.add_grouped_product_(unstack(gradient_buffer(weight)), grad, rows, grouping.ends)
        return grad_rows, _already_added(weight), None, None


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: Packed, bias: torch.Tensor | None, dtype: torch.dtype, kernels: Kernels
    ) -> torch.Tensor:
        ctx.others = weight, rows.dtype, kernels
        return kernels.packed_linear(rows, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        weight, dtype, kernels = ctx.others
        return grad.to(dtype) @ kernels.unpack(weight, dtype)[0], None, None, None, None


class _PackedGroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, stack: Packed, grouping: Grouping) -> torch.Tensor:
        ctx.others = stack, grouping
        return grouping.kernels.packed_grouped_product(rows, stack, grouping.ends, not stack.is_inputs_first)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        stack, grouping = ctx.others
        return grouping.kernels.packed_grouped_product(grad, stack, grouping.ends, stack.is_inputs_first), None, None


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: torch.Tensor, fixed_id: int | None) -> torch.Tensor:
        ctx.others = ids, weight, fixed_id
        return weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ids, weight, fixed_id = ctx.others
        grad = grad if fixed_id is None else grad.masked_fill((ids == fixed_id)[:, None], 0)
        gradient_buffer(weight).index_add_(0, ids, grad.float())
        return None, _already_added(weight), None


class _AddToColumns(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: torch.Tensor, firsts: Sequence[int], kernels: Kernels, *tensors: torch.Tensor
    ) -> torch.Tensor:
        inputs, ctx.weights, ctx.firsts = tensors[: len(firsts)], tensors[len(firsts) :], firsts
        ctx.save_for_backward(*inputs)
        output = output.clone()
        for rows, weight, first in zip(inputs, ctx.weights, firsts, strict=True):
            output.narrow(1, first, len(weight)).add_(kernels.linear(rows, weight.to(rows.dtype)))
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        grad_inputs = []
        for rows, weight, first in zip(ctx.saved_tensors, ctx.weights, ctx.firsts, strict=True):
            columns = grad.narrow(1, first, len(weight))
            add_product_(gradient_buffer(weight), columns.T, rows)
            grad_inputs.append(columns @ weight.to(grad.dtype))
        return grad, None, None, *grad_inputs, *map(_already_added, ctx.weights)


class _MarkGradientReady(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.weight = weight
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # Zeros, and no mark: a tied embedding adds its own gradient to these.
        return grad, torch.zeros_like(ctx.weight)

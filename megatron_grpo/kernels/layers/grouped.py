"""The steps of a mixture of experts, in plain torch.

Rows are sorted by group, and `ends` (int32) says where each group's rows end. The last group ends at the last row.
"""

import torch
import torch.nn.functional as F

_STRIDE_BYTES = 16  # `grouped_mm` takes only strides that are multiples of this


def sum_rows(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """For each line of `places` [tokens, copies], the sum of the rows that it names, taken in float32."""
    copies = rows.index_select(0, places.flatten()).unflatten(0, places.shape)
    return copies.sum(1, dtype=torch.float32).to(rows.dtype)


def grouped_product(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiply each of [rows, K] by its group's matrix in [groups, K, N]."""
    return F.grouped_mm(_aligned(rows), _aligned(matrices), offs=ends)


def add_grouped_product_(totals: torch.Tensor, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> None:
    """Add each group's left.T @ right, of [rows, N] and [rows, K], to the float32 `totals` [groups, N, K]."""
    # Float32 factors, because `grouped_mm` rounds its result to their dtype.
    totals.add_(F.grouped_mm(_aligned(left.float()).T, _aligned(right.float()), offs=ends))


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or a copy with strides that `grouped_mm` takes. No real model's sizes need the copy."""
    width, multiple = tensor.shape[-1], _STRIDE_BYTES // tensor.itemsize
    inner, *outer = sorted(tensor.stride())
    if inner == 1 and not any(stride % multiple for stride in outer):
        return tensor
    return tensor.new_empty(*tensor.shape[:-1], width + -width % multiple)[..., :width].copy_(tensor)

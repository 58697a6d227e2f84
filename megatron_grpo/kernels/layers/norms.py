"""RMSNorm with the steps around it, in plain torch and with gradients: the residual add before, and RoPE after."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from megatron_grpo.kernels.layers.elementwise import rotate


@dataclass(frozen=True)
class Norm:
    eps: float
    centered: bool = False  # it scales by 1 + weight


class Rotation(NamedTuple):
    """The rotary embedding of some tokens, as float32 [rows, n]. A head's first 2n columns rotate."""

    cos: torch.Tensor
    sin: torch.Tensor


class HeadNorms(NamedTuple):
    norm: Norm
    query_weight: torch.Tensor
    key_weight: torch.Tensor
    values: bool = False  # they are normed too, without a weight


class CacheDestination(NamedTuple):
    """Where keys and values go, in a pass without gradients."""

    cache: torch.Tensor
    slots: torch.Tensor  # int64 [rows]


def add_norm(
    stream: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, norm: Norm
) -> tuple[torch.Tensor, torch.Tensor]:
    """stream + update, rounded to their dtype, and the norm of that over its last dimension."""
    stream = stream if update is None else stream + update
    return stream, _normed(stream, weight, norm)


def rotate_heads(
    heads: torch.Tensor,
    kv_heads: int,
    rotation: Rotation | None,
    norms: HeadNorms | None,
    destination: CacheDestination | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Norm and rotate the queries and keys of [rows, queries and keys and values, dim]. `kv_heads` may be 0.

    Returns the queries, and the keys beside the values: as a new tensor, or in the destination's cache.
    """
    query, key, value = heads.split_with_sizes([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if norms:
        query, key = _normed(query, norms.query_weight, norms.norm), _normed(key, norms.key_weight, norms.norm)
        value = F.rms_norm(value.contiguous(), value.shape[2:], None, norms.norm.eps) if norms.values else value
    if rotation:
        turn = _Rotate.apply if torch.is_grad_enabled() else rotate
        query, key = turn(query, *rotation, 1), turn(key, *rotation, 1)
    entries = torch.cat([key, value], 1)
    return query.contiguous(), destination.cache.index_copy_(0, destination.slots, entries) if destination else entries


def _normed(x: torch.Tensor, weight: torch.Tensor, norm: Norm) -> torch.Tensor:
    x = x.contiguous()  # as a view, a key would keep all three projections until backward
    if not norm.centered:
        return F.rms_norm(x, weight.shape, weight, norm.eps)
    normed = F.rms_norm(x, weight.shape, None, norm.eps)
    return torch.addcmul(normed, normed, weight)  # in bfloat16, 1 + weight would lose most of the weight


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
        ctx.back = cos, sin, -direction
        return rotate(heads, cos, sin, direction)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return rotate(grad, *ctx.back), None, None, None

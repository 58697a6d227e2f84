"""Choose tokens from logits, with one given random number for each. A row's token depends on that row alone."""

import torch
import torch.nn.functional as F

from megatron_grpo.kernels.head.rows import cap_

_BLOCK = 128  # divides the usual vocabulary sizes
_SORTED_ROWS = 64  # at a time, as sorting takes over 20 bytes for each logit


def sample(logits: torch.Tensor, scale: float, uniforms: torch.Tensor, cap: float | None = None) -> torch.Tensor:
    """For each row, the token at which the running sum of softmax(scale·capped logits) passes its float64 uniform."""
    return _invert_cdf(_probabilities(logits, scale, cap), uniforms)[:, 0]


def sample_likeliest(
    logits: torch.Tensor,
    scale: float,
    uniforms: torch.Tensor,
    top_k: int | None,
    top_p: float,
    cap: float | None = None,
) -> torch.Tensor:
    """Sample among the `top_k` likeliest tokens, and of those among the fewest that make up `top_p` of them."""
    tokens = []
    for rows, fractions in zip(logits.split(_SORTED_ROWS), uniforms.split(_SORTED_ROWS), strict=True):
        shares, candidates = _probabilities(rows, scale, cap).topk(min(top_k or rows.shape[1], rows.shape[1]), 1)
        shares *= shares.cumsum(1) - shares < top_p * shares.sum(1, keepdim=True)
        tokens.append(candidates.gather(1, _invert_cdf(shares, fractions))[:, 0])
    return torch.cat(tokens)


def _probabilities(logits: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    logits = cap_(logits.to(torch.float32, copy=True), cap) if cap else logits
    return (logits if scale == 1 else logits.float() * scale).softmax(1, torch.float32)


def _invert_cdf(probabilities: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """Find the block, and then the token in it. A running sum in float32 would lose the rare tokens."""
    spare = -probabilities.shape[1] % _BLOCK
    blocks = (F.pad(probabilities, (0, spare)) if spare else probabilities).unflatten(1, (-1, _BLOCK))
    block, within = _locate(blocks.sum(2), uniforms[:, None])
    chosen = blocks[torch.arange(len(blocks), device=blocks.device), block[:, 0]]
    return (block * _BLOCK + _locate(chosen, within)[0]).clamp_(max=probabilities.shape[1] - 1)


def _locate(weights: torch.Tensor, fractions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The column that holds this fraction of each row's total, and how far into that column it lies."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    point = fractions.clamp(0, 1 - 1e-15) * cumulative[:, -1:]  # below the total, so the column's weight is not 0
    column = torch.searchsorted(cumulative, point, right=True).clamp_(max=weights.shape[1] - 1)
    return column, 1 - (cumulative.gather(1, column) - point) / weights.gather(1, column)

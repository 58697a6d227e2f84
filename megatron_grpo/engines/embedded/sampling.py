"""Choose tokens from logits, with one given random number for each."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from megatron_grpo.kernels.upload import upload
from megatron_grpo.records import Sampling

_BLOCK = 128  # divides the usual vocabulary sizes


def sample_rows(logits: torch.Tensor, uniforms: list[float], settings: Sequence[Sampling]) -> list[tuple[int, float]]:
    """A token and its log-prob for each row, under that row's settings."""
    alike: dict[tuple[float, float, int | None], list[int]] = defaultdict(list)
    for row, sampling in enumerate(settings):
        alike[sampling.temperature, sampling.top_p, sampling.top_k].append(row)
    chosen: dict[int, tuple[int, float]] = {}
    for rows in alike.values():
        fractions = upload(torch.tensor([uniforms[row] for row in rows], dtype=torch.float64), logits.device)
        tokens, logprobs = sample_tokens(logits if len(alike) == 1 else logits[rows], fractions, settings[rows[0]])
        chosen.update(zip(rows, zip(tokens.tolist(), logprobs.tolist(), strict=True), strict=True))
    return [chosen[row] for row in range(len(settings))]


def sample_tokens(
    logits: torch.Tensor, uniforms: torch.Tensor, sampling: Sampling
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their log-probs. A row's token depends on that row alone, and so not on the batch."""
    scaled = logits if sampling.temperature in (0, 1) else logits.float() / sampling.temperature
    probabilities = scaled.softmax(1, torch.float32)
    if sampling.temperature == 0:
        tokens = probabilities.argmax(1, keepdim=True)
    elif sampling.top_k is None and sampling.top_p == 1:
        tokens = _invert_cdf(probabilities, uniforms)
    else:
        top_probabilities, candidates = probabilities.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]), 1)
        top_probabilities *= top_probabilities.cumsum(1) - top_probabilities < sampling.top_p * top_probabilities.sum(
            1, keepdim=True
        )
        tokens = candidates.gather(1, _invert_cdf(top_probabilities, uniforms))
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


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

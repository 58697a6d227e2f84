"""The two passes over a chunk of logits, in plain torch.

`targets` index this shard's columns, and lie outside them when another rank holds the target.
Logits may be bfloat16; the arithmetic is at least float32. With a `cap`, they become cap·tanh(logits / cap) first.
"""

import torch

# Each pass makes a few temporaries of this many elements: cache-sized on CPU, launch-amortising on GPU.
_BLOCK_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}


def row_statistics(logits: torch.Tensor, targets: torch.Tensor, scale: float, cap: float | None = None) -> torch.Tensor:
    """For z = scale·logits, return [4, rows]: max z, Σ exp(z − max), Σ exp(z − max)·(z − max), the target's z or 0."""
    statistics = logits.new_zeros(4, len(logits), dtype=working_dtype(logits))
    if logits.shape[1] == 0:  # a shard of nothing but padding
        statistics[0] = torch.finfo(statistics.dtype).min
        return statistics
    columns, held = _held(targets, logits)
    statistics[3] = cap_(logits.gather(1, columns)[:, 0].to(statistics.dtype), cap) * scale * held
    for rows in _blocks(logits):
        shifted = cap_(logits[rows].to(statistics.dtype, copy=True), cap).mul_(scale)
        statistics[0, rows] = peak = shifted.amax(1)
        exponentials = shifted.sub_(peak[:, None]).exp()
        statistics[1, rows] = exponentials.sum(1)
        statistics[2, rows] = exponentials.mul_(shifted).sum(1)
    return statistics


def row_gradients_(
    logits: torch.Tensor,
    targets: torch.Tensor,
    scale: float,
    logsumexp: torch.Tensor,
    entropy: torch.Tensor,
    grad_logprobs: torch.Tensor,
    grad_entropy: torch.Tensor | None,
    cap: float | None = None,
) -> None:
    """Overwrite `logits` with their gradient: scale·(g·(one-hot − p) − g_entropy·p·(log p + entropy))."""
    if logits.shape[1] == 0:
        return
    columns, held = _held(targets, logits)
    pull = (grad_logprobs * scale)[:, None]
    for rows in _blocks(logits):
        block = cap_(logits[rows].to(logsumexp.dtype), cap)
        slopes = cap_slopes(block, cap) if cap else None
        block.mul_(scale).sub_(logsumexp[rows, None])
        if grad_entropy is None:
            block.exp_().mul_(-pull[rows])
        else:
            factor = (block + entropy[rows, None]).mul_(grad_entropy[rows, None] * -scale).sub_(pull[rows])
            block.exp_().mul_(factor)
        block.scatter_add_(1, columns[rows], pull[rows] * held[rows, None])
        if slopes is not None:
            block.mul_(slopes)
        if block.dtype != logits.dtype:
            logits[rows] = block


def cap_(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def cap_slopes(capped: torch.Tensor, cap: float) -> torch.Tensor:
    """Return the derivative of `cap_`, from its result."""
    return 1 - (capped / cap).square_()


def working_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _held(targets: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    columns = targets.clamp(0, logits.shape[1] - 1)
    return columns[:, None], columns == targets


def _blocks(logits: torch.Tensor) -> list[slice]:
    step = max(1, _BLOCK_ELEMENTS.get(logits.device.type, 1 << 26) // logits.shape[1])
    return [slice(start, start + step) for start in range(0, len(logits), step)]

"""The two passes over a chunk of logits, in Triton. `rows.py` defines what they compute."""

import torch
import triton
import triton.language as tl

_BLOCK = 4096
# 16 logits for each thread. A fused multiply-add would round scale·logit otherwise than the maximum was rounded.
_OPTIONS = {"BLOCK": _BLOCK, "num_warps": 8, "enable_fp_fusion": False}


def row_statistics(logits: torch.Tensor, targets: torch.Tensor, scale: float, cap: float | None = None) -> torch.Tensor:
    rows, width = logits.shape
    statistics = logits.new_empty(4, rows, dtype=torch.float32)
    if rows:
        with torch.cuda.device_of(logits):
            statistics_kernel[(rows,)](
                logits, targets.contiguous(), statistics, rows, width, *logits.stride(), float(scale), cap, **_OPTIONS
            )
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
    rows, width = logits.shape
    if not logits.numel():
        return
    # Autograd hands over the gradient of a sum with a stride of 0.
    per_row = [
        None if x is None else x.contiguous() for x in (targets, logsumexp, entropy, grad_logprobs, grad_entropy)
    ]
    with torch.cuda.device_of(logits):
        gradients_kernel[(rows, triton.cdiv(width, _BLOCK))](
            logits, *per_row, width, *logits.stride(), float(scale), cap, **_OPTIONS
        )


@triton.jit
def load_capped(logits: tl.tensor, inside: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Load logits in float32, and apply `rows.cap_`. The interpreter has no tanh."""
    x = tl.load(logits, inside, 0.0).to(tl.float32)
    if CAP is not None:
        decay = tl.exp(tl.abs(x) * (-2 / CAP))
        x = (1 - decay) / (1 + decay) * tl.where(x < 0, -CAP, CAP)
    return x


# Triton compiles again for each pattern of divisibility in its arguments. Only that of the logits is worth it.
@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["targets"])
def statistics_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    statistics: tl.tensor,
    rows: int,
    width: int,
    row_stride: int,
    column_stride: tl.constexpr,  # loads are wide only if this is known to be 1, which Triton 3.9 does not infer
    scale: float,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program reads one row, once, and rescales its sums whenever the maximum rises."""
    row = tl.program_id(0).to(tl.int64)  # tokens × vocabulary passes 2^31
    logits += row * row_stride
    peak = tl.full((), -3.4028234663852886e38, tl.float32)  # finite, so that 0·(old − new maximum) is 0
    sums, moments = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        z = load_capped(logits + columns.to(tl.int64) * column_stride, inside, CAP) * scale
        new_peak = tl.maximum(peak, tl.max(tl.where(inside, z, peak), 0))
        shift = tl.maximum(peak - new_peak, -1e4)
        factor = tl.exp(shift)
        shifted = tl.where(inside, z - new_peak, -1e4)
        exponentials = tl.exp(shifted)
        moments = (moments + shift * sums) * factor + exponentials * shifted
        sums = sums * factor + exponentials
        peak = new_peak
    target = tl.load(targets + row).to(tl.int64)
    chosen = load_capped(logits + target * column_stride, (target >= 0) & (target < width), CAP) * scale
    statistics += row
    tl.store(statistics, peak)
    tl.store(statistics + rows, tl.sum(sums, 0))
    tl.store(statistics + rows + rows, tl.sum(moments, 0))
    tl.store(statistics + rows + rows + rows, chosen)


@triton.jit(do_not_specialize_on_alignment=["targets", "logsumexp", "entropy", "grad_logprobs", "grad_entropy"])
def gradients_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    logsumexp: tl.tensor,
    entropy: tl.tensor,
    grad_logprobs: tl.tensor,
    grad_entropy: tl.tensor,
    width: int,
    row_stride: int,
    column_stride: tl.constexpr,
    scale: float,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program overwrites one block of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    block = logits + row * row_stride + columns.to(tl.int64) * column_stride
    capped = load_capped(block, inside, CAP)
    logprobs = tl.where(inside, capped * scale - tl.load(logsumexp + row), 0.0)
    pull = tl.load(grad_logprobs + row) * scale
    push = pull
    if grad_entropy is not None:
        push += tl.load(grad_entropy + row) * scale * (logprobs + tl.load(entropy + row))
    gradient = tl.where(columns == tl.load(targets + row), pull, 0.0) - tl.exp(logprobs) * push
    if CAP is not None:
        gradient *= 1 - capped * capped * (1 / (CAP * CAP))
    tl.store(block, gradient.to(logits.dtype.element_ty), inside)

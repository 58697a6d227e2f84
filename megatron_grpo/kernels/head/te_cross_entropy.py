"""Log-probs and their gradient from Transformer Engine's vocabulary-parallel cross-entropy.

It is the function behind Megatron's `te_parallel_cross_entropy`. It knows no temperature, cap, padding or entropy,
so it gets a scaled and padded float32 copy of the logits, and the entropy stays with the row kernels.
"""

import inspect
from collections.abc import Callable

import torch
import torch.distributed as dist
from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

from megatron_grpo.kernels.head.rows import cap_, cap_slopes

_PADDING = -1e30  # a shard of nothing but −inf would give NaN
# ignore_idx and is_cg_capturable, by position as 2.9 takes no keywords. Without the second, older versions read the
# loss's gradient on the host. Newer ones warn about it.
_OPTIONS = () if "overwrite_input" in inspect.signature(parallel_cross_entropy).parameters else (-100, True)


class CrossEntropy:
    """Replaces the row kernels, collectively. As for them, `targets` index this shard's columns."""

    def __init__(self, row_gradients_: Callable[..., None], group: dist.ProcessGroup | None, shard_rows: int) -> None:
        self._row_gradients, self._group, self._shard_rows = row_gradients_, group, shard_rows

    def logprobs(self, logits: torch.Tensor, targets: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
        return -self._losses(self._padded(logits, scale, cap), targets)

    def row_gradients_(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        scale: float,
        logsumexp: torch.Tensor,
        entropy: torch.Tensor,
        grad_logprobs: torch.Tensor,
        grad_entropy: torch.Tensor | None,
        cap: float | None,
    ) -> None:
        padded = self._padded(logits, scale, cap).requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self._losses(padded, targets), padded, grad_logprobs * -scale)
        gradient = gradient[0, :, : logits.shape[1]]
        if cap:
            gradient *= cap_slopes(cap_(logits.to(torch.float32, copy=True), cap), cap)
        if grad_entropy is None:
            logits.copy_(gradient)
        else:
            zeros = torch.zeros_like(entropy)
            self._row_gradients(logits, targets, scale, logsumexp, entropy, zeros, grad_entropy, cap)
            logits.add_(gradient)

    def _padded(self, logits: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
        padded = logits.new_empty(1, len(logits), self._shard_rows, dtype=torch.float32)
        cap_(padded[0, :, : logits.shape[1]].copy_(logits), cap).mul_(scale)
        padded[0, :, logits.shape[1] :] = _PADDING
        return padded

    def _losses(self, padded: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        first_row = self._shard_rows * self._group.rank() if self._group else 0
        return parallel_cross_entropy(padded, (targets + first_row)[None], 0.0, False, self._group, *_OPTIONS)[0]

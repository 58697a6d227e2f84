"""The output projection and softmax over a vocabulary shard, one chunk of tokens at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megatron_grpo.config.sections.training import KernelName
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.kernels.head.rows import working_dtype
from megatron_grpo.kernels.layers.linear import add_product_

CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}  # enough for efficient GEMMs


@dataclass(frozen=True)
class Softmax:
    """How logits become probabilities. Rank r of `group` holds rows r·V to (r + 1)·V of the weight."""

    temperature: float = 1.0
    vocab_size: int | None = None  # rows from here on are padding
    group: dist.ProcessGroup | None = None
    chunk_tokens: int | None = None
    kernels: KernelName = "auto"
    float32_logits: bool = False  # otherwise they are rounded to the weight's dtype
    logit_cap: float | None = None  # logits become cap·tanh(logits / cap), before the temperature


class HeadPass:
    """One walk over the tokens. Only one chunk of logits exists, and `backward` turns it into its own gradient."""

    def __init__(self, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, softmax: Softmax) -> None:
        self._group = softmax.group if softmax.group is not None and softmax.group.size() > 1 else None
        first_row = len(weight) * self._group.rank() if self._group else 0
        real_rows = len(weight) if softmax.vocab_size is None else max(0, softmax.vocab_size - first_row)
        self._hidden, self._weight, self._padded_shape = hidden.detach(), weight.detach()[:real_rows], weight.shape
        self.kernels = choose_kernels(softmax.kernels, hidden.device.type, hidden.dtype)
        self._cross_entropy = self.kernels.cross_entropy and self.kernels.cross_entropy(self._group, len(weight))
        self._targets = targets - first_row
        self._scale, self._cap = 1.0 / softmax.temperature, softmax.logit_cap
        self._chunk_tokens = softmax.chunk_tokens or CHUNK_TOKENS.get(hidden.device.type, 2048)
        self._logits_dtype = working_dtype(hidden) if softmax.float32_logits else hidden.dtype
        self._grad_hidden: torch.Tensor | None = None
        self._grad_weight: torch.Tensor | None = None
        self.logprobs, self.entropy, self.logsumexp = (
            hidden.new_empty(len(hidden), dtype=working_dtype(hidden)) for _ in range(3)
        )

    def want_gradients(self, hidden: bool, weight: bool, weight_grad: torch.Tensor | None = None) -> None:
        """Say which gradients `backward` computes. The weight's is added to `weight_grad`, if that is given."""
        self._grad_hidden = torch.empty_like(self._hidden, dtype=self.logprobs.dtype) if hidden else None
        if weight:
            self._grad_weight = self.logprobs.new_zeros(self._padded_shape) if weight_grad is None else weight_grad

    def chunks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield each chunk's tokens and logits. The logits are freed before the next are made."""
        for start in range(0, len(self._hidden), self._chunk_tokens):
            tokens = slice(start, start + self._chunk_tokens)
            logits = self.kernels.linear(self._hidden[tokens], self._weight, None, self._logits_dtype)
            yield tokens, logits
            logits.untyped_storage().resize_(0)  # the caller's loop still has the name

    def forward(self, tokens: slice, logits: torch.Tensor) -> None:
        """Fill in `logprobs`, `entropy` and `logsumexp` for these tokens."""
        shards = [self.kernels.row_statistics(logits, self._targets[tokens], self._scale, self._cap)]
        if self._group:
            local, shards = shards[0], [torch.empty_like(shards[0]) for _ in range(self._group.size())]
            dist.all_gather(shards, local, group=self._group)
        peak, total, moment, _ = statistics = _merged(shards) if self._group else shards[0]
        self.logsumexp[tokens] = peak + total.log()
        self.logprobs[tokens] = logprobs_of(statistics)
        self.entropy[tokens] = total.log() - moment / total
        if self._cross_entropy:
            self.logprobs[tokens] = self._cross_entropy.logprobs(logits, self._targets[tokens], self._scale, self._cap)

    def backward(
        self, tokens: slice, logits: torch.Tensor, grad_logprobs: torch.Tensor, grad_entropy: torch.Tensor | None
    ) -> None:
        targets, logsumexp, entropy = self._targets[tokens], self.logsumexp[tokens], self.entropy[tokens]
        kernels = self._cross_entropy or self.kernels
        kernels.row_gradients_(logits, targets, self._scale, logsumexp, entropy, grad_logprobs, grad_entropy, self._cap)
        grad_logits = logits.to(self._weight.dtype)
        if self._grad_hidden is not None:
            self._grad_hidden[tokens] = grad_logits @ self._weight
        if self._grad_weight is not None:
            add_product_(self._grad_weight[: len(self._weight)], grad_logits.T, self._hidden[tokens])

    def gradients(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Return the gradients of the hidden states, summed over the shards, and of this shard of the weight."""
        if self._group and self._grad_hidden is not None and len(self._grad_hidden):
            dist.all_reduce(self._grad_hidden, group=self._group)
        return self._grad_hidden, self._grad_weight


def logprobs_of(statistics: torch.Tensor) -> torch.Tensor:
    """Return the log-probs, given the `row_statistics` of a whole vocabulary. The sampler uses it too."""
    peak, total, _, chosen = statistics
    return chosen - peak - total.log()


def _merged(shards: list[torch.Tensor]) -> torch.Tensor:
    peaks, sums, moments, chosen = torch.stack(shards, 1)
    peak = peaks.amax(0)
    shifts = (peaks - peak).clamp(min=-1e4)  # exp gives 0 either way, and 0·shift stays finite
    factors = shifts.exp()
    return torch.stack([peak, (factors * sums).sum(0), (factors * (moments + shifts * sums)).sum(0), chosen.sum(0)])


def fused_linear_logprobs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    softmax: Softmax,
    weight_grad: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Differentiable log-probs and entropies, for losses that couple tokens. Backward recomputes the logits.

    With `weight_grad`, backward adds the weight's gradient to that, and returns none.
    """
    return _Logprobs.apply(hidden, weight, targets, softmax, weight_grad)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        softmax: Softmax,
        weight_grad: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        head = HeadPass(hidden, weight, targets, softmax)
        for tokens, logits in head.chunks():
            head.forward(tokens, logits)
        ctx.save_for_backward(hidden, weight, targets, head.logsumexp, head.entropy)
        ctx.softmax, ctx.weight_grad = softmax, weight_grad
        ctx.set_materialize_grads(False)
        return head.logprobs, head.entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: torch.Tensor | None, grad_entropy: torch.Tensor | None) -> Any:
        hidden, weight, targets, logsumexp, entropy = ctx.saved_tensors
        head = HeadPass(hidden, weight, targets, ctx.softmax)
        head.logsumexp, head.entropy = logsumexp, entropy
        head.want_gradients(ctx.needs_input_grad[0], ctx.needs_input_grad[1], ctx.weight_grad)
        grad_logprobs = torch.zeros_like(entropy) if grad_logprobs is None else grad_logprobs
        for tokens, logits in head.chunks():
            head.backward(tokens, logits, grad_logprobs[tokens], None if grad_entropy is None else grad_entropy[tokens])
        grad_hidden, grad_weight = head.gradients()
        return grad_hidden, grad_weight if ctx.weight_grad is None else None, None, None, None

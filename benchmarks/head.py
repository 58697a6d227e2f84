"""The head's forward and backward pass, beside the three GEMMs that it cannot avoid and its peers."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from megatron_grpo.kernels import fused_linear_policy_loss
from megatron_grpo.kernels.choice import KernelsUnavailable, choose_kernels

FLOOR = "three GEMMs"
_MAX_ERROR = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
_SEQUENCE_TOKENS = 256  # Liger takes whole sequences, and chunks by them

Gradients = tuple[torch.Tensor, ...]  # that a call allocates: the hidden states', then the weight's


class Problem:
    """An on-policy update, in which every contender must find the same gradients."""

    def __init__(self, tokens: int, width: int, vocabulary: int, device: str, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self.hidden = torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=True)
        self.weight = torch.randn(vocabulary, width, device=device, dtype=dtype).mul_(width**-0.5).requires_grad_()
        self.targets = torch.randint(vocabulary, (tokens,), device=device)
        self.sequences = tokens // _SEQUENCE_TOKENS if tokens % _SEQUENCE_TOKENS == 0 else 1
        self.advantages = torch.randn(self.sequences, device=device).repeat_interleave(tokens // self.sequences)
        self.buffer = torch.zeros_like(self.weight, dtype=torch.float32)

    @torch.no_grad()
    def gemms(self) -> Gradients:
        logits = self.hidden @ self.weight.T
        return logits @ self.weight, logits.T @ self.hidden

    def ours(self, **options: Any) -> Gradients:
        weights = torch.full_like(self.advantages, 1 / len(self.targets))
        output = fused_linear_policy_loss(self.hidden, self.weight, self.targets, self.advantages, weights, **options)
        return torch.autograd.grad(output.loss, self.hidden if "weight_grad" in options else (self.hidden, self.weight))

    def plain(self, loss: Callable[..., torch.Tensor]) -> Gradients:
        return torch.autograd.grad(
            loss(self.hidden, self.weight, self.targets, self.advantages), (self.hidden, self.weight)
        )

    def liger(self, module: Callable[..., Any]) -> Gradients:
        targets = self.targets.view(self.sequences, -1)
        hidden, advantages = self.hidden.view(*targets.shape, -1), self.advantages.view_as(targets)[:, 0]
        loss, _ = module(hidden, self.weight, targets, torch.ones_like(targets), advantages)
        return torch.autograd.grad(loss, (self.hidden, self.weight))


def naive_loss(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, advantages: torch.Tensor
) -> torch.Tensor:
    logprobs = (hidden @ weight.T).float().log_softmax(1).gather(1, targets[:, None])[:, 0]
    ratio = (logprobs - logprobs.detach()).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def contenders(problem: Problem) -> dict[str, Callable[[], Gradients]]:
    found = {
        FLOOR: problem.gemms,
        "naive torch": partial(problem.plain, naive_loss),
        "ours": problem.ours,
        "ours, as training calls it": partial(problem.ours, weight_grad=problem.buffer),
        "ours, on torch kernels": partial(problem.ours, weight_grad=problem.buffer, kernels="torch"),
    }
    if problem.hidden.is_cuda:
        found["torch.compile"] = partial(problem.plain, torch.compile(naive_loss, dynamic=False))
        with suppress(KernelsUnavailable):
            choose_kernels("transformer_engine", "cuda", problem.hidden.dtype)
            found["Transformer Engine"] = partial(problem.plain, _transformer_engine_loss)
    try:
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
    except ImportError as error:
        print(f"Liger is left out: {error}", file=sys.stderr)
    else:
        module = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo")
        found["Liger"] = partial(problem.liger, module)
    return found


def compare(shape: str, device: str, dtype: torch.dtype, rounds: int) -> Iterator[dict[str, Any]]:
    tokens, width, vocabulary = map(int, shape.split("x"))
    problem = Problem(tokens, width, vocabulary, device, dtype)
    calls, rows = contenders(problem), {}
    expected = problem.plain(naive_loss)
    for name, call in list(calls.items()):
        problem.buffer.zero_()
        try:
            actual = (*call(), problem.buffer)[:2]  # this call also warms up
        except Exception as error:
            if name.startswith("ours") or name == FLOOR:
                raise
            print(f"{name} is left out: {error}", file=sys.stderr)
            del calls[name]
            continue
        difference = _worst_error(actual, expected)
        if name.startswith("ours") and not difference < _MAX_ERROR[dtype]:
            raise SystemExit(f"{name}, at {shape}: the gradients differ from naive torch's by {difference}")
        rows[name] = {"error": None if name == FLOOR else difference, "extra MiB": _extra_bytes(call, device) / 2**20}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(_seconds(call, device))
    for name, seconds in times.items():
        ratio = statistics.median(measured / floor for measured, floor in zip(seconds, times[FLOOR], strict=True))
        yield {"shape": shape, "head": name, "seconds": statistics.median(seconds), "÷ GEMMs": ratio, **rows[name]}


def _worst_error(actual: Gradients, expected: Gradients) -> float:
    """Relative, and NaN if either gradient holds one."""
    errors = [(a.float() - b).norm() / b.float().norm() for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def _transformer_engine_loss(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, advantages: torch.Tensor
) -> torch.Tensor:
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    return (parallel_cross_entropy((hidden @ weight.T)[None], targets[None])[0] * advantages).mean()


def _seconds(call: Callable[[], Gradients], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def _extra_bytes(call: Callable[[], Gradients], device: str) -> int:
    """The peak of torch's allocations during a call, beyond the gradients that it returns."""
    gradients: list[torch.Tensor] = []
    return peak_bytes(lambda: gradients.extend(call()), device) - sum(gradient.nbytes for gradient in gradients)


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """How far torch's allocations rise during a call."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

"""Whole training steps on random weights and tokens, with no generation."""

import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.random_models import (
    Step,
    one_rank,
    random_source,
    replaying,
    shaped_like,
    sized,
    take_turns,
    usual_dtype,
)
from megatron_grpo.batching.bundles import Bundler
from megatron_grpo.credit.assignment import assign_credit
from megatron_grpo.learner.dealing import distribute_groups
from megatron_grpo.learner.learner import Learner
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Episode, Group, Row, Score

_PEER_TOKENS = 16_384  # in one of its micro-batches, at most


@dataclass(frozen=True)
class Job:
    """Groups under one prompt each, whose advantages are 1 and −1 in turn."""

    groups: int
    size: int
    prompt: int
    completion: int
    spread: float = 0.0  # the groups' completions range from 1 − spread to 1 + spread times that length
    budget: int | str = "auto"

    def ids(self, vocab_size: int) -> list[np.ndarray]:
        """A group's rows have one length, so that the peer needs no padding."""
        draw, lengths = np.random.default_rng(0), np.linspace(1 - self.spread, 1 + self.spread, self.groups)
        groups = [draw.integers(vocab_size, size=(self.size, self.prompt + int(n))) for n in lengths * self.completion]
        for ids in groups:
            ids[:, : self.prompt] = ids[0, : self.prompt]
        return groups

    def episodes(self, vocab_size: int) -> list[Group]:
        def episode(ids: np.ndarray, reward: float) -> Episode:
            prompt, completion = np.split(ids.astype(np.int32), [self.prompt])
            return Episode((Row(prompt, completion, np.ones(len(completion), bool)),), Score(reward))

        return [tuple(episode(ids, 1.0 - i % 2) for i, ids in enumerate(group)) for group in self.ids(vocab_size)]

    @property
    def tokens(self) -> int:
        """With each prompt once."""
        return self.groups * (self.prompt + self.size * self.completion)


def _mixture(layers: int, hidden: int, heads: tuple[int, int, int], count: int, active: int, width: int) -> Any:
    experts = {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}
    return sized("qwen3_moe", layers, hidden, heads, 1024, norm_topk_prob=True, **experts)


def experts(rounds: int) -> list[dict[str, Any]]:
    """The vocabulary is small, so that the head hides nothing."""
    if torch.cuda.is_available():  # four layers of Qwen3-30B-A3B
        shape, job = (4, 2048, (32, 4, 128)), Job(32, 2, 1, 4096, budget=16_384)
        models = {
            "dense, of the same active FLOPs": sized("qwen3", *shape, 1024, intermediate_size=8 * 768),
            "128 experts, 8 active": _mixture(*shape, 128, 8, 768),
        }
    else:
        job = Job(16, 2, 1, 64, budget=512)
        models = {f"{count} experts, 2 active": _mixture(4, 64, (4, 2, 16), count, 2, 32) for count in (8, 128)}
    with one_rank() as ranks:
        return _compare({name: _our_step(model, job, ranks) for name, model in models.items()}, job, rounds)


def dense(rounds: int) -> list[dict[str, Any]]:
    """Qwen3-0.6B's shape. A CPU takes two of its layers, and shorter sequences."""
    layers, length = (28, 16_384) if torch.cuda.is_available() else (2, 256)
    model, job = shaped_like("Qwen3-0.6B", layers), Job(2, 2, 1, length, budget=length)
    with one_rank() as ranks:
        steps = {"transformers": _peer_step(model, job, ranks.device, False), "ours": _our_step(model, job, ranks)}
        return _compare(steps, job, rounds)


def groups(rounds: int) -> Iterator[dict[str, Any]]:
    """Groups of 8 at the default budget, beside transformers with Liger's kernels. A CPU takes a small case."""
    uses_liger = torch.cuda.is_available() and find_spec("liger_kernel") is not None
    if torch.cuda.is_available() and not uses_liger:
        print("Liger is left out: pip install -e '.[bench]'", file=sys.stderr)
    cases = {"2 layers of Qwen3-0.6B": (shaped_like("Qwen3-0.6B", 2, 1024), Job(2, 8, 50, 64, 0.5))}
    if torch.cuda.is_available():
        cases = {
            "Qwen3-0.6B": (shaped_like("Qwen3-0.6B"), Job(32, 8, 200, 512, 0.5)),
            "8 layers of Qwen3-8B": (shaped_like("Qwen3-8B", 8), Job(8, 8, 500, 2048, 0.5)),
        }
    with one_rank() as ranks:
        for name, (model, job) in cases.items():
            # Ours comes first, so that it sizes its micro-batches for an empty card, and is freed before the peer.
            ours = _our_step(model, job, ranks)
            flops, (row,) = ours().flops, _compare({"ours": ours}, job, rounds)
            del ours
            gc.collect()
            peer = "transformers with Liger" if uses_liger else "transformers"
            (theirs,) = _compare({peer: _peer_step(model, job, ranks.device, uses_liger)}, job, rounds)
            gc.collect()
            case = {"case": f"{name}; {job.prompt} + {job.completion}"}
            yield case | row | {"TFLOP/s": flops / row["seconds"] / 1e12}
            yield case | theirs | {"× the first": theirs["seconds"] / row["seconds"]}


def prefix(rounds: int) -> list[dict[str, Any]]:
    """A prompt as long as the budget, computed once, and again in each micro-batch. A CPU takes a fifth of a model."""
    model = shaped_like("Qwen3-0.6B") if torch.cuda.is_available() else shaped_like("SmolLM2-135M", 6, 49_152 // 5)
    job = Job(1, 16, 32_000, 4000, budget=32_768) if torch.cuda.is_available() else Job(1, 16, 4000, 500, budget=4096)
    with one_rank() as ranks:
        step = _our_step(model, job, ranks)
        repeating = mock.patch.object(Bundler, "is_worth_holding", mock.Mock(return_value=False))(step)
        return _compare({"held": step, "repeated": repeating}, job, rounds)


def _our_step(model: Any, job: Job, ranks: Ranks) -> Any:
    config, episodes = replaying(job.completion, micro_batch_tokens=job.budget), job.episodes(model.vocab_size)
    learner = Learner(config, random_source(model), ranks, usual_dtype(ranks.device), {})
    return lambda: learner.learn(1, assign_credit(distribute_groups(episodes, config, ranks), config, {}))


def _peer_step(model: Any, job: Job, device: torch.device, uses_liger: bool) -> Step:
    """The same gradient, as the ratio is 1. It has no float32 master weights, which favours it."""
    with device:
        network = transformers.AutoModelForCausalLM.from_config(model, dtype=usual_dtype(device))
    if uses_liger:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_qwen3(model=network)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-6, fused=True)
    # A micro-batch holds rows of one advantage, so that the loss is the library's own cross-entropy.
    signed = [(sign, ids[first::2]) for ids in job.ids(model.vocab_size) for first, sign in ((0, 1), (1, -1))]
    batches = [
        (sign, rows)
        for sign, ids in signed
        for rows in torch.from_numpy(ids).to(device).split(max(1, _PEER_TOKENS // ids.shape[1]))
    ]

    def step() -> None:
        for sign, ids in batches:
            labels = torch.nn.functional.pad(ids[:, job.prompt :], (job.prompt, 0), value=-100)
            (network(ids, labels=labels, use_cache=False).loss * sign / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _compare(steps: dict[str, Step], job: Job, rounds: int) -> list[dict[str, Any]]:
    medians = take_turns(steps, rounds)
    first = next(iter(medians.values()))
    return [
        {"contender": name, "seconds": median, "× the first": median / first, "tokens/s": job.tokens / median}
        for name, median in medians.items()
    ]

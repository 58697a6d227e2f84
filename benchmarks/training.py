"""Whole training steps on random weights and tokens, with no generation."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from megatron_grpo.backend.groups import megatron_groups
from megatron_grpo.config import parse_config
from megatron_grpo.learner import Learner
from megatron_grpo.learner.dealing import distribute_groups
from megatron_grpo.models import Architecture, ModelSource
from megatron_grpo.models.families import find_family
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.parallel.world import join_world
from megatron_grpo.records import Episode, Row, Score

Step = Callable[[], object]


@dataclass(frozen=True)
class Job:
    """Sequences in pairs, of advantages 1 and −1, that share only their first token."""

    sequences: int
    length: int
    micro_batch_tokens: int

    def ids(self, vocab_size: int) -> np.ndarray:
        ids = np.random.default_rng(0).integers(vocab_size, size=(self.sequences, self.length + 1), dtype=np.int32)
        ids[:, 0] = 0
        return ids


def _model(family: str, layers: int, hidden: int, heads: tuple[int, int, int], vocab: int, **rest: Any) -> Any:
    sizes = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, hidden_size=hidden, vocab_size=vocab, **sizes, **rest
    )


def _mixture(layers: int, hidden: int, heads: tuple[int, int, int], count: int, active: int, width: int) -> Any:
    experts = {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}
    return _model("qwen3_moe", layers, hidden, heads, 1024, norm_topk_prob=True, **experts)


def qwen3_8b() -> Architecture:
    return find_family("qwen3")(_model("qwen3", 36, 4096, (32, 8, 128), 151936, intermediate_size=12288))


def experts(rounds: int) -> list[dict[str, Any]]:
    """The vocabulary is small, so that the head hides nothing."""
    if torch.cuda.is_available():  # four layers of Qwen3-30B-A3B
        shape, job = (4, 2048, (32, 4, 128)), Job(64, 4096, 16384)
        models = {
            "dense, of the same active FLOPs": _model("qwen3", *shape, 1024, intermediate_size=8 * 768),
            "128 experts, 8 active": _mixture(*shape, 128, 8, 768),
        }
    else:
        job = Job(32, 64, 512)
        models = {f"{count} experts, 2 active": _mixture(4, 64, (4, 2, 16), count, 2, 32) for count in (8, 128)}
    with _one_rank() as ranks:
        return _take_turns({name: _our_step(model, job, ranks) for name, model in models.items()}, job, ranks, rounds)


def dense(rounds: int) -> list[dict[str, Any]]:
    """Qwen3-0.6B's shape. A CPU takes two of its layers, and shorter sequences."""
    layers, job = (28, Job(4, 16384, 16384)) if torch.cuda.is_available() else (2, Job(2, 256, 256))
    sizes = {"intermediate_size": 3072, "tie_word_embeddings": True, "max_position_embeddings": 40960}
    model = _model("qwen3", layers, 1024, (16, 8, 128), 151936, **sizes)
    with _one_rank() as ranks:
        steps = {"transformers": _plain_step(model, job, ranks.device), "ours": _our_step(model, job, ranks)}
        return _take_turns(steps, job, ranks, rounds)


class _RandomWeights(ModelSource):
    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.architecture.shapes()

    def read(self, name: str, region: tuple[slice, ...]) -> torch.Tensor:
        """Large embeddings keep tokens apart through the layers, so that routers spread them over all experts."""
        noise = torch.randn(self.shapes[name], device="cuda" if torch.cuda.is_available() else "cpu")[region]
        return noise if "embed" in name else noise * 0.02 + (1 if "norm" in name else 0)


@contextmanager
def _one_rank() -> Iterator[Ranks]:
    with join_world() as world, megatron_groups(ranks := Ranks(world, Layout()), 1):
        yield ranks


def _dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def _our_step(model: Any, job: Job, ranks: Ranks) -> Step:
    config = parse_config(
        {
            "output_dir": "unused",
            "model": {"path": "random"},
            "rollout": {"replay_path": "unused", "max_new_tokens": job.length},
            "train": {"micro_batch_tokens": job.micro_batch_tokens},
        }
    )
    source = _RandomWeights(Path(), find_family(model.model_type)(model))
    learner = Learner(config, source, ranks, _dtype(ranks.device))
    groups = [
        tuple(Episode((Row(pair[0, :1], pair[i, 1:], np.ones(job.length, bool)),), Score(1.0 - i)) for i in (0, 1))
        for pair in job.ids(model.vocab_size).reshape(-1, 2, job.length + 1)
    ]
    return lambda: learner.learn(1, distribute_groups(groups, config, ranks))


def _plain_step(model: Any, job: Job, device: torch.device) -> Step:
    """The same clipped loss. It has no float32 master weights, which favours it."""
    with device:
        network = transformers.AutoModelForCausalLM.from_config(model, dtype=_dtype(device))
    optimizer = torch.optim.AdamW(network.parameters(), 1e-6, fused=True)
    sequences = torch.from_numpy(job.ids(model.vocab_size)).long().to(device)

    def step() -> None:
        for index, ids in enumerate(sequences):
            logits = network(ids[None, :-1], use_cache=False).logits[0]
            logprobs = -torch.nn.functional.cross_entropy(logits.float(), ids[1:], reduction="none")
            del logits
            ratio, advantage = (logprobs - logprobs.detach()).exp(), (-1) ** index
            losses = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            (losses.sum() / (job.sequences * job.length)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _take_turns(steps: dict[str, Step], job: Job, ranks: Ranks, rounds: int) -> list[dict[str, Any]]:
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if ranks.device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}  # the first turn warms up
    first, tokens = next(iter(medians.values())), job.sequences * job.length
    return [
        {"contender": name, "seconds": median, "× the first": median / first, "tokens/s": tokens / median}
        for name, median in medians.items()
    ]

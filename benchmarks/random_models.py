"""Models of real shapes with random weights, on one rank, and the timing of their steps."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from megatron_grpo.backend.groups import megatron_groups
from megatron_grpo.config import Config, parse_config
from megatron_grpo.models import ModelSource
from megatron_grpo.models.families import find_family
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.parallel.world import join_world

Step = Callable[[], object]

# The family, layers, hidden size, (heads, KV heads, their width), the MLP's width, and whether the head is tied.
_SHAPES = {
    "SmolLM2-135M": ("llama", 30, 576, (9, 3, 64), 1536, True),
    "Qwen3-0.6B": ("qwen3", 28, 1024, (16, 8, 128), 3072, True),
    "Qwen2.5-1.5B": ("qwen2", 28, 1536, (12, 2, 128), 8960, True),
    "Qwen3-8B": ("qwen3", 36, 4096, (32, 8, 128), 12288, False),
}


def sized(family: str, layers: int, hidden: int, heads: tuple[int, int, int], vocab: int, **rest: Any) -> Any:
    sizes = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, hidden_size=hidden, vocab_size=vocab, **sizes, **rest
    )


def shaped_like(name: str, layers: int | None = None, vocab: int = 151_936) -> Any:
    family, depth, hidden, heads, width, tied = _SHAPES[name]
    rest = {"intermediate_size": width, "tie_word_embeddings": tied, "max_position_embeddings": 40_960}
    return sized(family, layers or depth, hidden, heads, vocab, **rest)


class _RandomWeights(ModelSource):
    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.architecture.shapes()

    def read(self, name: str, region: tuple[slice, ...]) -> torch.Tensor:
        """Large embeddings keep tokens apart through the layers, so that routers spread them over all experts."""
        noise = torch.randn(self.shapes[name], device="cuda" if torch.cuda.is_available() else "cpu")[region]
        return noise if "embed" in name else noise * 0.02 + (1 if "norm" in name else 0)


def random_source(model: Any) -> ModelSource:
    return _RandomWeights(Path(), find_family(model.model_type)(model))


def replaying(max_new_tokens: int, **train: Any) -> Config:
    rollout = {"replay_path": "unused", "max_new_tokens": max_new_tokens}
    return parse_config({"output_dir": "unused", "model": {"path": "random"}, "rollout": rollout, "train": train})


@contextmanager
def one_rank() -> Iterator[Ranks]:
    with join_world() as world, megatron_groups(ranks := Ranks(world, Layout()), 1):
        yield ranks


def usual_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def take_turns(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    """The median seconds of each, after a turn that warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}

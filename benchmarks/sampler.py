"""The embedded engine alone, on random weights and prompts, through the calls that a run makes."""

import gc
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.random_models import random_source, shaped_like, take_turns, usual_dtype
from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.embedded import EmbeddedEngine
from megatron_grpo.engines.loop import together
from megatron_grpo.records import Request, Sampling
from megatron_grpo.sync.buckets import Bucket

# The shape, the groups of 8, and the lengths of a prompt and of a completion.
_GPU_CASES = [
    ("Qwen2.5-1.5B", 32, 200, 512),
    ("Qwen2.5-1.5B", 2, 200, 512),
    ("Qwen2.5-1.5B", 1, 30_000, 256),
    ("Qwen3-0.6B", 32, 1024, 512),
    ("Qwen3-0.6B", 32, 4096, 256),
    ("Qwen3-8B", 32, 500, 512),
]
_CPU_CASES = [("Qwen3-0.6B", 2, 100, 32)]


def sampler(rounds: int) -> Iterator[dict[str, Any]]:
    """Each round includes its prefill, its allocation and its captures. A CPU takes two layers."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name, groups, prompt, completion in _GPU_CASES if device.type == "cuda" else _CPU_CASES:
        model = shaped_like(name, None if device.type == "cuda" else 2)
        requests = group_requests(groups, prompt, Sampling(completion, 1.0, frozenset()), model.vocab_size)
        with closing(random_engine(model, device, prompt + completion)) as engine:
            (seconds,) = take_turns({name: lambda: sample_all(engine, requests)}, rounds).values()  # noqa: B023
            engine.release()
        gc.collect()
        yield {
            "case": f"{name}; {groups} × 8; {prompt} + {completion}",
            "seconds": seconds,
            "tokens/s": len(requests) * completion / seconds,
            "ms a step": seconds / completion * 1e3,
        }


def group_requests(groups: int, prompt: int, sampling: Sampling, vocab_size: int) -> list[Request]:
    prompts = np.random.default_rng(0).integers(vocab_size, size=(groups, prompt)).tolist()
    return [Request("random", ids, sampling, 8 * group + i) for group, ids in enumerate(prompts) for i in range(8)]


def random_engine(model: Any, device: torch.device, max_tokens: int, folder: Path = Path()) -> EmbeddedEngine:
    source, dtype = random_source(model), usual_dtype(device)
    shapes = source.architecture.streamed()
    engine = EmbeddedEngine(
        source.architecture, EngineContext(folder, shapes, dtype, device, max_tokens), RolloutConfig()
    )
    engine.load_weights((Bucket({name: shapes[name]}, source.read(name, ()).flatten()) for name in shapes), 0)
    return engine


def sample_all(engine: EmbeddedEngine, requests: list[Request]) -> None:
    engine.loop.run(together(map(engine.sample, requests)))
    engine.free_cache()

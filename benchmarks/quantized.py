"""LoRA on a base in NF4 beside a plain one: a training step, decoding, loading and memory, on random weights."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.head import peak_bytes
from benchmarks.random_models import one_rank, random_source, shaped_like, sized, take_turns, usual_dtype
from benchmarks.sampler import group_requests, sample_all
from benchmarks.training import Job
from megatron_grpo.config import parse_config
from megatron_grpo.credit.assignment import assign_credit
from megatron_grpo.learner.dealing import distribute_groups
from megatron_grpo.learner.learner import Learner
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Sampling
from megatron_grpo.session.assembly import Assembly
from megatron_grpo.session.models import open_policy
from megatron_grpo.sync.buckets import fill_buckets
from megatron_grpo.sync.folder import SHARD_BYTES, write_safetensors

_DECODED = 32  # tokens of each of 32 rows


def _cases() -> dict[str, tuple[Any, Job]]:
    def mixture(layers: int, hidden: int, heads: tuple[int, int, int], count: int, active: int, width: int) -> Any:
        experts = {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}
        return sized("qwen3_moe", layers, hidden, heads, 1024, **experts)

    if torch.cuda.is_available():
        job = Job(4, 8, 500, 2048)
        return {
            "8 layers of Qwen3-8B": (shaped_like("Qwen3-8B", 8), job),
            "4 layers of Qwen3-30B-A3B": (mixture(4, 2048, (32, 4, 128), 128, 8, 768), job),
        }
    small = sized("llama", 30, 576, (9, 3, 64), 49_152, intermediate_size=1536, tie_word_embeddings=True)
    return {
        "SmolLM2-135M": (small, Job(1, 8, 100, 128)),
        "2 layers of 32 experts, 4 active": (mixture(2, 1024, (8, 2, 128), 32, 4, 768), Job(2, 8, 100, 128)),
    }


def beside_a_plain_base(rounds: int) -> Iterator[dict[str, Any]]:
    with one_rank() as ranks:
        for name, (model, job) in _cases().items():
            with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
                _write_model(model, Path(folder), usual_dtype(ranks.device))
                sides = {setting: _Side(folder, setting, job, ranks, stack) for setting in ("none", "nf4")}
                training = take_turns({setting: side.train for setting, side in sides.items()}, rounds)
                decoding = take_turns({setting: side.decode for setting, side in sides.items()}, rounds)
                for setting, side in sides.items():
                    yield {
                        "case": name,
                        "quantize": setting,
                        "training s": training[setting],
                        "× plain training": training[setting] / training["none"],
                        "decoding ms a step": decoding[setting] / _DECODED * 1e3,
                        "× plain decoding": decoding[setting] / decoding["none"],
                        "loading s": side.loading_seconds,
                        "base MiB": side.base_bytes / 2**20,
                        "step's extra MiB": peak_bytes(side.train, ranks.device.type) / 2**20,
                    }


def _write_model(model: Any, folder: Path, dtype: torch.dtype) -> None:
    source = random_source(model)
    read = partial(source.read, region=())
    write_safetensors(fill_buckets(source.architecture.shapes(), read, dtype, torch.device("cpu"), SHARD_BYTES), folder)
    model.to_json_file(folder / "config.json")


class _Side:
    """A learner and its embedded engine, joined as in a run."""

    def __init__(self, folder: str, setting: str, job: Job, ranks: Ranks, stack: ExitStack) -> None:
        self._config = config = parse_config(
            {
                "output_dir": "unused",
                "model": {"path": folder, "quantize": setting},
                "lora": {"rank": 16},
                "data": {"train": "generated:addition"},
                "rewards": [{"function": "addition_sentence"}],
                "rollout": {"max_new_tokens": job.completion},
                "algorithm": {"importance": "none"},
            }
        )
        source, start = open_policy(config, None, weights=True), time.perf_counter()
        assembly, vocab_size = Assembly(config, source, ranks, stack), source.architecture.vocab_size
        self._learner, self._ranks = Learner(config, source, ranks, assembly.dtype, {}), ranks
        self.loading_seconds = time.perf_counter() - start
        self.base_bytes = sum(weight.nbytes for weight in self._learner.policy.base.values())
        self._serving = assembly.serving(2 * _DECODED)
        self._serving.connect(self._learner.policy.weights, self._learner)
        self._episodes = job.episodes(vocab_size)
        self._requests = group_requests(4, 8, Sampling(_DECODED, 1.0, frozenset()), vocab_size)

    def train(self) -> None:
        rollouts = distribute_groups(self._episodes, self._config, self._ranks)
        self._learner.learn(1, assign_credit(rollouts, self._config, {}))

    def decode(self) -> None:
        with self._serving.sampling_at(0):
            sample_all(self._serving.engine, self._requests)

"""The host's time with the kernels left out. A GPU is idle wherever its own work takes less than this."""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.random_models import one_rank, random_source, replaying, sized, take_turns
from benchmarks.sampler import group_requests, random_engine, sample_all
from benchmarks.training import Job
from megatron_grpo.credit.assignment import assign_credit
from megatron_grpo.engines.embedded import engine as engine_module
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.graphs import Graphs
from megatron_grpo.engines.embedded.step import StepLauncher
from megatron_grpo.kernels.attention.paths import Paths
from megatron_grpo.learner.dealing import distribute_groups
from megatron_grpo.learner.learner import Learner
from megatron_grpo.records import Sampling
from tests.support.tiny import tiny_tokenizer

_CPU, _VOCABULARY, _STEPS = torch.device("cpu"), 256, 512
_ASCII = 3, 97  # the tiny tokenizer's ids of whole characters, as nearly all of a real one's are


def host(rounds: int) -> Iterator[dict[str, Any]]:
    endless = Sampling(_STEPS, 1.0, frozenset())
    yield _decoding("256 rows", 32, 200, endless, rounds)
    yield _decoding("256 rows that end one by one", 32, 200, Sampling(_STEPS, 1.0, frozenset({3})), rounds)
    yield _decoding(
        "256 rows with a stop string", 32, 200, Sampling(_STEPS, 1.0, frozenset(), stop_texts=("</answer>",)), rounds
    )
    yield _decoding("256 rows under prompts of 8,000", 32, 8000, endless, rounds)
    yield _decoding("16 rows", 2, 200, endless, rounds)
    yield _decoding("1,024 rows", 128, 200, endless, rounds)
    if find_spec("triton"):
        yield from _micro_batch(rounds)
    else:
        print("the micro-batch is left out: pip install triton", file=sys.stderr)


def _narrow(layers: int) -> Any:
    return sized("qwen3", layers, 16, (2, 1, 16), _VOCABULARY, intermediate_size=16)


def _decoding(case: str, groups: int, prompt: int, sampling: Sampling, rounds: int) -> dict[str, Any]:
    """From the requests to their answers, over the number of steps. A graph's replay only supplies random tokens."""
    supply = itertools.cycle(torch.randint(*_ASCII, (997, 1024), generator=torch.Generator().manual_seed(0)))

    def compute(steps: StepLauncher, constants: Any, vectors: torch.Tensor, items: torch.Tensor) -> list[torch.Tensor]:
        return [next(supply)[: vectors.shape[1]].clone(), torch.zeros(vectors.shape[1])]

    def capture(work: Any) -> tuple[Any, Any]:
        outputs = work()
        return lambda: outputs[0].copy_(next(supply)[: len(outputs[0])]), outputs

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(engine_module, "_pace", return_value=(Graphs(_CPU, capture), 1)),
        mock.patch.object(StepLauncher, "_compute", compute),
        mock.patch.object(Decoder, "forward"),
        closing(random_engine(_narrow(1), _CPU, prompt + _STEPS, Path(folder))) as engine,
    ):
        tiny_tokenizer().save_pretrained(folder)
        requests = group_requests(groups, prompt, sampling, _VOCABULARY)
        (seconds,) = take_turns({case: lambda: sample_all(engine, requests)}, rounds).values()
    return {"work": f"a decoding step: {case}", "ms": seconds / _STEPS * 1e3}


def _micro_batch(rounds: int) -> Iterator[dict[str, Any]]:
    """Qwen3-0.6B's 28 layers, so narrow that torch's own operators take no time. Triton's launches are only counted."""
    import triton

    from megatron_grpo.kernels import triton_kernels

    config, launches = replaying(512, kernels="triton", micro_batch_tokens=32_768), itertools.count()

    def count_launch(*args: Any, **options: Any) -> None:
        next(launches)

    with (
        mock.patch.object(triton.JITFunction, "run", count_launch),
        mock.patch.object(triton_kernels, "INTERPRETED", True),
        one_rank() as ranks,
    ):
        learner = Learner(config, random_source(_narrow(28)), ranks, torch.bfloat16, {})
        large, small = (
            assign_credit(distribute_groups(job.episodes(_VOCABULARY), config, ranks), config, {})
            for job in (Job(7, 8, 200, 512), Job(1, 2, 2, 2))
        )

        def pack() -> None:
            (batch,) = learner.prepare(large)[0].batches
            paths = Paths(batch.spans, ranks.device)
            _ = paths.table, paths.positions, paths.query_items(64), paths.readers(len(batch.tokens), 128, None)

        def head(index: int, given: Any) -> torch.Tensor:
            return given.hidden.sum()

        batches = learner.prepare(small)[0].batches * 8
        before = next(launches)
        seconds = take_turns({"pack": pack, "layers": lambda: learner.policy.backward(batches, head)}, rounds)
        each = (next(launches) - before - 1) // (len(batches) * (rounds + 1))
    yield {"work": "a micro-batch of 30,000 tokens: planning, packing and tables", "ms": seconds["pack"] * 1e3}
    layers = {"ms": seconds["layers"] / len(batches) * 1e3, "Triton launches": each}
    yield {"work": "a micro-batch: 28 layers, forward and back", **layers}

"""Sample with the embedded engine, and compare with transformers."""

import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.embedded import EmbeddedEngine
from megatron_grpo.engines.loop import together
from megatron_grpo.models import open_model
from megatron_grpo.records import Request, Sampling
from megatron_grpo.sync.folder import read_buckets
from tests.support import oracle

CPU = torch.device("cpu")
PATIENCE = 120  # seconds, after which a test has hung
SAMPLING = Sampling(max_new_tokens=70, temperature=0.7, stop_ids=frozenset({2, 7, 40, 99}))
SYSTEM = list(range(10, 40))
GROUPS = [([5], (1, 2, 3)), ([*SYSTEM, *range(40, 47)], (4, 5, 6, 7, 8)), ([*SYSTEM, 9, 260, 8, 7], (9, 2**62 + 9))]
REQUESTS = [Request("a", prompt, SAMPLING, seed) for prompt, seeds in GROUPS for seed in seeds]


def buckets_of(folder):
    return list(read_buckets(open_model(folder), torch.float32, CPU, bucket_bytes=1))


def open_engine(folder, max_sequences=None, keeps_routing=False):
    source = open_model(folder)
    context = EngineContext(source.folder, source.architecture.streamed(), torch.float32, CPU, 200)
    context = replace(context, routed=source.architecture if keeps_routing else None)
    engine = EmbeddedEngine(source.architecture, context, RolloutConfig(max_sequences=max_sequences))
    engine.load_weights(buckets_of(folder), version=3)
    return engine


def start(engine, requests):
    return engine.loop.start(together(engine.sample(request) for request in requests))


def complete(engine, requests=REQUESTS):
    return start(engine, requests).result(PATIENCE)


@torch.no_grad()
def assert_sampled_from(models_by_version, requests, completions, tolerance=3e-5):
    """Each token has transformers' log-prob under its version, and is where its seed's uniform falls."""
    for request, done in zip(requests, completions, strict=True):
        ids, stream = torch.tensor([request.prompt_ids + done.ids]), random.Random(request.seed)
        logits = {version: models_by_version[version](ids).logits[0] for version in set(done.versions)}
        for index, (token, logprob, version) in enumerate(zip(done.ids, done.logprobs, done.versions, strict=True)):
            expected = (logits[version][len(request.prompt_ids) - 1 + index] / request.sampling.temperature).softmax(0)
            assert logprob == pytest.approx(expected[token].log().item(), abs=tolerance)
            assert expected[:token].sum() - 1e-4 <= stream.random() <= expected[: token + 1].sum() + 1e-4


def assert_logprobs_match_transformers(folder):
    with closing(open_engine(folder)) as engine:
        assert_sampled_from({3: oracle.load(folder)}, REQUESTS, complete(engine))


async def rest(engine):
    engine.forget_prefixes()

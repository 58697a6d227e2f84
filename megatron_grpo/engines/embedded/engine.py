"""Batched generation: prefill each prompt once, then decode until every completion has ended."""

import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice

import torch

from megatron_grpo.engines.base import Engine, EngineContext
from megatron_grpo.engines.embedded.cache import Cache
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.sampling import sample_tokens
from megatron_grpo.errors import RunError
from megatron_grpo.models import Architecture
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import Completion, Request, Sampling
from megatron_grpo.sync.buckets import Bucket, checked

_PREFILL_TOKENS = 4096


class EmbeddedEngine(Engine):
    def __init__(
        self, model: Architecture, context: EngineContext, max_sequences: int, float32_logits: bool = False
    ) -> None:
        self._decoder = Decoder(model, context.dtype, context.device, float32_logits)
        self._context, self._max_sequences = context, max_sequences
        self._version: int | None = None
        self._closed = threading.Event()

    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        self._version = None
        for bucket in checked(buckets, self._context.shapes):
            for name, tensor in bucket.tensors().items():
                self._decoder.tensors[name].copy_(tensor)
        self._version = version

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        completions = (done for batch in self._batches(requests) for done in self._complete(batch, sampling))
        try:
            return [list(islice(completions, len(request.seeds))) for request in requests]
        finally:
            self._decoder.linear.release()  # training needs the memory, and then changes the weights

    def close(self) -> None:
        self._closed.set()

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """A group is split only if it is larger than a whole batch."""
        limit = self._max_sequences
        parts = [
            replace(request, seeds=request.seeds[start : start + limit])
            for request in requests
            for start in range(0, len(request.seeds), limit)
        ]
        return (parts[run.start : run.stop] for run in _runs([len(part.seeds) for part in parts], limit))

    def _complete(self, requests: list[Request], sampling: Sampling) -> list[Completion]:
        if self._version is None:
            raise RunError("the engine has no complete set of weights")
        cache, hidden = self._prefill(requests)
        logits = self._decoder.logits(hidden)[cache.prompt_of]
        streams = [random.Random(seed) for request in requests for seed in request.seeds]
        ids: list[list[int]] = [[] for _ in streams]
        logprobs: list[list[float]] = [[] for _ in streams]
        live = list(range(len(streams)))  # the completion in each row of the cache
        while not self._closed.is_set():
            heartbeat.beat()
            uniforms = torch.tensor([streams[i].random() for i in live], dtype=torch.float64, device=logits.device)
            tokens, token_logprobs = sample_tokens(logits, uniforms, sampling)
            for i, token, logprob in zip(live, tokens.tolist(), token_logprobs.tolist(), strict=True):
                ids[i].append(token)
                logprobs[i].append(logprob)
            finished = [ids[i][-1] in sampling.stop_ids or len(ids[i]) == sampling.max_new_tokens for i in live]
            if all(finished):
                return [
                    Completion(row, values, "stop" if row[-1] in sampling.stop_ids else "length", self._version)
                    for row, values in zip(ids, logprobs, strict=True)
                ]
            if any(finished):
                order = cache.drop(finished)
                live, tokens = [live[row] for row in order], tokens[order]
            logits = self._decoder.logits(self._decoder.hidden_states(tokens, cache.advance(), cache.decode))
        raise RunError("the engine was closed while it generated")

    def _prefill(self, requests: list[Request]) -> tuple[Cache, torch.Tensor]:
        """The cache, and the last hidden state of each prompt."""
        device = self._context.device
        lengths = [len(request.prompt_ids) for request in requests]
        like = torch.empty(0, dtype=self._context.dtype, device=device)
        cache = Cache(self._decoder.model, lengths, [len(request.seeds) for request in requests], like)
        last_states = []
        for prompts in _runs(lengths, _PREFILL_TOKENS):
            heartbeat.beat()
            tokens = torch.tensor([token for i in prompts for token in requests[i].prompt_ids], device=device)
            positions = torch.cat([torch.arange(lengths[i], device=device) for i in prompts])
            hidden = self._decoder.hidden_states(tokens, positions, partial(cache.prefill, prompts))
            last_states.append(hidden[[end - 1 for end in accumulate(lengths[i] for i in prompts)]])
        return cache, torch.cat(last_states)


def _runs(sizes: Sequence[int], limit: int) -> Iterator[range]:
    """Consecutive items whose sizes sum to at most `limit`, or one item alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield range(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield range(start, len(sizes))

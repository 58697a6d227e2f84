"""The KV cache of a batch of completions. Each prompt is computed once and stored once."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from megatron_grpo.kernels.attention import Span, forest_attention
from megatron_grpo.kernels.products import batched_float32_product
from megatron_grpo.models import Architecture

_GROWTH_TOKENS = 64


class Cache:
    """Row r is a live completion. All rows advance together, so their own keys need no mask."""

    def __init__(
        self, model: Architecture, prompt_lengths: Sequence[int], samples: Sequence[int], like: torch.Tensor
    ) -> None:
        self._model = model
        self._lengths = list(prompt_lengths)
        self._seats = max(samples)  # of each prompt, where its rows' queries meet its keys
        seats = [prompt * self._seats + i for prompt, count in enumerate(samples) for i in range(count)]
        self._seat_of = torch.tensor(seats, device=like.device)
        self._length_of = torch.tensor(self._lengths, device=like.device)
        beyond = torch.arange(max(self._lengths), device=like.device) >= self._length_of[:, None]
        self._prompt_mask = like.new_zeros(beyond.shape).masked_fill_(beyond, -torch.inf)[:, None, None]

        def storage(rows: int, tokens: int) -> list[torch.Tensor]:
            return [like.new_zeros(2, rows, model.kv_heads, tokens, model.head_dim) for _ in range(model.layers)]

        self._prompts = storage(len(self._lengths), max(self._lengths))
        self._own = storage(len(seats), 0)
        self._generated = 0

    @property
    def prompt_of(self) -> torch.Tensor:
        return self._seat_of // self._seats

    def prefill(
        self, prompts: range, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Attention for these prompts, packed end to end."""
        ends = list(accumulate(self._lengths[prompt] for prompt in prompts))
        spans = [Span(rows, rows) for rows in map(range, [0, *ends], ends)]
        entries = torch.stack([key, value]).transpose(1, 2)
        for prompt, (rows, _, _) in zip(prompts, spans, strict=True):
            self._prompts[layer][:, prompt, :, : len(rows)] = entries[:, :, rows.start : rows.stop]
        return forest_attention(query, key, value, spans, self._model.softmax_scale)

    def advance(self) -> torch.Tensor:
        """Make room for one more token in each row, and return its position."""
        if self._generated == self._own[0].shape[3]:
            growth = max(_GROWTH_TOKENS, self._generated // 2)
            for layer, own in enumerate(self._own):
                self._own[layer] = torch.nn.functional.pad(own[:, : len(self._seat_of)], (0, 0, 0, growth))
        self._generated += 1
        return self._length_of[self.prompt_of] + self._generated - 1

    def decode(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Attention for one new token in each row."""
        own_keys, own_values = self._own[layer][:, : len(query), :, : self._generated]
        own_keys[:, :, -1], own_values[:, :, -1] = key, value
        prompt_keys, prompt_values = self._prompts[layer]
        query = query.unflatten(1, (self._model.kv_heads, -1))
        # A key bias adds thousands to every score, and bfloat16 would keep little of their differences.
        prompt_scores = batched_float32_product(self._by_prompt(query), prompt_keys.mT).add_(self._prompt_mask)
        own_scores = batched_float32_product(query, own_keys.mT)
        scores = torch.cat([self._by_row(prompt_scores), own_scores], -1).mul_(self._model.softmax_scale)
        on_prompt, on_own = scores.softmax(-1).to(query.dtype).split([prompt_keys.shape[2], self._generated], -1)
        return (self._by_row(self._by_prompt(on_prompt) @ prompt_values) + on_own @ own_values).flatten(1, 2)

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Fill the holes from the end, so that few rows move. Returns the old row of each that is left."""
        live = len(finished) - sum(finished)
        holes = [row for row in range(live) if finished[row]]
        movers = [row for row in range(live, len(finished)) if not finished[row]]
        order = list(range(live))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        for own in self._own if holes else ():
            own[:, holes] = own[:, movers]
        self._seat_of = self._seat_of[order]
        return order

    def _by_prompt(self, values: torch.Tensor) -> torch.Tensor:
        """[rows, kv_heads, g, x] to [prompts, kv_heads, seats·g, x]."""
        seated = values.new_zeros(len(self._lengths) * self._seats, *values.shape[1:])
        seated[self._seat_of] = values
        return seated.unflatten(0, (-1, self._seats)).transpose(1, 2).flatten(2, 3)

    def _by_row(self, values: torch.Tensor) -> torch.Tensor:
        return values.unflatten(2, (self._seats, -1))[self.prompt_of, :, self._seat_of % self._seats]

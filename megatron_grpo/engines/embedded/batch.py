"""Continuous batching, one token at a time. What it computes depends only on the order of the calls that it gets."""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from megatron_grpo.engines.embedded.attention import DecodeAttention
from megatron_grpo.engines.embedded.decoder import Decoder, as_routing
from megatron_grpo.engines.embedded.draft import Draft
from megatron_grpo.engines.embedded.prefill import Piece, Prefill, passes_of, pieces_of
from megatron_grpo.engines.embedded.prefixes import Node, PrefixTree
from megatron_grpo.engines.embedded.sampling import sample_rows
from megatron_grpo.engines.embedded.storage import Pool, RowMemories, Tails
from megatron_grpo.errors import RunError
from megatron_grpo.kernels.delta_net import step_delta_net_
from megatron_grpo.kernels.upload import upload
from megatron_grpo.models.layers.site import Lookback, Tensor
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import Completion


@dataclass
class _Row:
    draft: Draft
    context: Node  # all that the draft had when it joined
    tail_length: int = 0


@dataclass
class _Decoding:
    """The past of one new token in each row."""

    attention: DecodeAttention
    memories: RowMemories

    def attend(self, layer: int, lookback: Lookback, query: Tensor, entries: Tensor, sinks: Tensor | None) -> Tensor:
        return self.attention(layer, lookback, query, entries, sinks)

    def recur(self, layer: int, inputs: Tensor, taps: Tensor, decay: Tensor, strength: Tensor, key_dim: int) -> Tensor:
        return step_delta_net_(inputs, taps, decay, strength, key_dim, self.memories.of_first(len(inputs), layer))


class Batch:
    """The prefix cache holds the contexts of the rows, and the last `max_rows` sequences that finished."""

    def __init__(self, decoder: Decoder, max_rows: int, closed: threading.Event, keeps_routing: bool) -> None:
        self._decoder, self._max_rows, self._closed = decoder, max_rows, closed
        self._keeps_routing = keeps_routing
        self._recurs = any(layer.mixer.state_size for layer in decoder.model.kinds)
        self._waiting: deque[Draft] = deque()
        self._start_empty()

    @torch.inference_mode()
    def step(self, arrived: Sequence[Draft], cancelled: Collection[Draft], version: int) -> dict[Draft, Completion]:
        """Sample a token for each row, and for each waiting draft that there is room for. Returns those that ended."""
        self._waiting += arrived
        if cancelled:
            self._waiting = deque(draft for draft in self._waiting if draft not in cancelled)
            self._remove(cancelled)
        states = [self._decode()] if self._rows else []
        states += self._admit()
        if not states:
            return {}
        ended = self._sample(torch.cat(states), version)
        for index, row in enumerate(self._rows):
            if row.draft in ended:
                self._keep(index)
        self._remove(ended)
        heartbeat.beat()
        return ended

    def forget(self) -> None:
        """Free all that was computed from the weights. The rows go back to the front of the queue."""
        self._waiting.extendleft(row.draft for row in reversed(self._rows))
        self._prefixes.clear()
        self._start_empty()

    def abandon(self) -> None:
        """Drop the drafts too."""
        self.forget()
        self._waiting.clear()

    def _start_empty(self) -> None:
        self._like = like = torch.empty(0, dtype=self._decoder.dtype, device=self._decoder.device)
        self._pool, self._tails = Pool(self._decoder.model, like, self._keeps_routing), Tails(self._decoder.model, like)
        self._memories = RowMemories()
        self._prefixes = PrefixTree(self._pool)
        self._rows: list[_Row] = []
        self._finished: deque[tuple[Node, Node]] = deque()  # where each one's prompt ends, and where it ends
        self._attention: DecodeAttention | None = None

    def _decode(self) -> torch.Tensor:
        """The hidden state of each row's newest token."""
        rows, places = self._rows, [row.tail_length for row in self._rows]
        self._tails.reserve(len(rows), max(places) + 1, max(row.draft.request.sampling.max_new_tokens for row in rows))
        if not self._attention:
            contexts = [row.context for row in rows]
            self._attention = DecodeAttention(contexts, self._pool, self._tails, self._like)
        self._attention.aim(places)
        inputs = [[row.draft.ids[-1] for row in rows], [row.context.length + row.tail_length for row in rows]]
        tokens, positions = upload(torch.tensor(inputs), self._decoder.device)
        for row in rows:
            row.tail_length += 1
        hidden, chosen = self._decoder.hidden_states(tokens, positions, _Decoding(self._attention, self._memories))
        if self._keeps_routing:
            for row, choices in zip(rows, as_routing(chosen), strict=True):
                row.draft.routing.append(choices)
        return hidden

    def _admit(self) -> list[torch.Tensor]:
        """Give the free rows to waiting drafts. Returns the hidden state of each one's last token."""
        first = len(self._rows)
        pieces: dict[Node, list[Piece]] = {}
        while self._waiting and len(self._rows) < self._max_rows:
            draft = self._waiting.popleft()
            context = draft.all_ids()
            last, cached = self._prefixes.hold(context)
            if last.state is None and last not in pieces:
                pieces[last] = list(pieces_of(context, last, cached, self._recurs))
            self._rows.append(_Row(draft, last))
            self._attention = None
        for together in passes_of(piece for each in pieces.values() for piece in each):
            if self._closed.is_set():
                raise RunError("the engine was closed")
            Prefill(self._decoder, self._pool, together).run()
            heartbeat.beat()
        self._memories.put(first, [row.context.memories for row in self._rows[first:]])
        if self._pool.routing is not None:
            for row in self._rows[first:]:
                row.draft.routing.extend(self._pool.routing[row.context.all_slots()[len(row.draft.routing) :]])
        return [row.context.state for row in self._rows[first:] if row.context.state is not None]

    def _sample(self, states: torch.Tensor, version: int) -> dict[Draft, Completion]:
        drafts = [row.draft for row in self._rows]
        uniforms, settings = [draft.stream.random() for draft in drafts], [draft.request.sampling for draft in drafts]
        chosen = sample_rows(self._decoder.logits(states), uniforms, settings)
        return {
            draft: completion
            for draft, (token, logprob) in zip(drafts, chosen, strict=True)
            if (completion := draft.add(token, logprob, version))
        }

    def _keep(self, index: int) -> None:
        """Move a finished row into the prefix cache, where an agent's next turn will find it."""
        row = self._rows[index]
        if len(self._finished) == self._max_rows:
            oldest = self._finished.popleft()
            self._prefixes.release(oldest[1])
            self._drop_unused_memories(*oldest)
        last, cached = self._prefixes.hold(row.draft.all_ids()[:-1])  # the last token was never an input
        self._finished.append((row.context, last))
        if new := range(cached - row.context.length, row.tail_length):
            self._tails.save(index, new, self._pool, upload(torch.from_numpy(last.slots), self._decoder.device))
            if self._pool.routing is not None:
                self._pool.routing[last.slots] = row.draft.routing[cached:]
        last.memories = last.memories or self._memories.copy_of(index)

    def _remove(self, drafts: Collection[Draft]) -> None:
        """The last row fills each hole, so that few tails move."""
        for index in reversed(range(len(self._rows))):
            if self._rows[index].draft in drafts:
                self._prefixes.release(context := self._rows[index].context)
                mover = self._rows.pop()
                if index < len(self._rows):
                    self._rows[index] = mover
                    self._tails.move(len(self._rows), index, mover.tail_length)
                    self._memories.move(len(self._rows), index)
                self._attention = None
                self._drop_unused_memories(context)

    def _drop_unused_memories(self, *nodes: Node) -> None:
        """An episode's earlier turns stay cached as its prefix, but a state for each of them would be too much."""
        if self._recurs:
            used = {*(row.context for row in self._rows), *(node for ends in self._finished for node in ends)}
            for node in set(nodes) - used:
                node.memories, node.state = {}, None

"""Continuous batching, one token at a time. What it computes depends only on the order of the calls that it gets."""

import logging
import threading
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from itertools import count, islice

import numpy as np
import torch

from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.draft import ActiveRow, Draft
from megatron_grpo.engines.embedded.graphs import Download
from megatron_grpo.engines.embedded.memory_budget import CacheLimits, MemoryBudget
from megatron_grpo.engines.embedded.prefill import Prefill, PrefillChunk, group_into_passes, split_context
from megatron_grpo.engines.embedded.prefixes import PrefixNode, PrefixTree
from megatron_grpo.engines.embedded.step import StepLauncher
from megatron_grpo.errors import RunError
from megatron_grpo.kernels.transfers import upload
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import Completion

logger = logging.getLogger(__name__)

_FEW_ROWS = 16
_HEADROOM = 256  # steps that every row must have slots for before another row joins


class Batch:
    """The prefix cache holds the contexts of the rows and, in the slots that those leave, finished sequences.

    The device is `steps_ahead` of the tokens that the host has seen, so a row may run so many steps past its stop.
    """

    def __init__(
        self, decoder: Decoder, steps: StepLauncher, budget: MemoryBudget, steps_ahead: int, closed: threading.Event
    ) -> None:
        self._decoder, self._cache, self._steps, self._budget = decoder, decoder.cache, steps, budget
        self._steps_ahead, self._closed = steps_ahead, closed
        self._limits: CacheLimits | None = None
        self._waiting: deque[Draft] = deque()
        self._rows: list[ActiveRow] = []  # in `ActiveRow.order`
        self._launched: deque[tuple[list[ActiveRow], Download]] = deque()
        self._prefixes = PrefixTree(self._cache.slots)
        self._finished: deque[tuple[PrefixNode, PrefixNode]] = deque()  # each one's context, and its whole sequence
        self._is_full = False  # nothing more can join until a row leaves
        self._numbers = count()
        self._has_warned = False

    @torch.inference_mode()
    def step(self, arrived: Sequence[Draft], cancelled: Collection[Draft], version: int) -> dict[Draft, Completion]:
        """Sample a token for each row, and for each waiting draft that there is room for. Returns those that ended."""
        self._waiting += arrived
        if cancelled:
            self._waiting, self._is_full = deque(draft for draft in self._waiting if draft not in cancelled), False
            self._remove([row for row in self._rows if row.draft in cancelled])
        if self._waiting and not self._is_full:
            self._admit()
        if rows := self._rows_with_room():
            self._launched.append((rows, self._steps.launch(rows)))
        ended: dict[Draft, Completion] = {}
        while len(self._launched) > (self._steps_ahead if rows else 0):
            ended |= self._collect(*self._launched.popleft(), version)
        heartbeat.beat()
        return ended

    @torch.inference_mode()
    def forget(self) -> None:
        """Drop all that was computed from the weights. The rows go back to the front of the queue."""
        self._launched.clear()
        self._preempt(self._rows)
        self._evict(len(self._finished))
        self._cache.slots.reorder()  # their numbers order the rows, which must not depend on what came before
        self._cache.lanes.reorder()

    def free(self) -> None:
        """Forget all that was computed, and give the cache's memory back."""
        self.forget()
        self._start_empty()

    def abandon(self) -> None:
        """Drop all rows and drafts, and free the cache. It works in any state, also after a failed step."""
        self._rows, self._is_full = [], False
        for queue in (self._waiting, self._launched, self._finished):
            queue.clear()
        self._start_empty()

    def _start_empty(self) -> None:
        self._prefixes.clear()
        self._cache.free()
        self._steps.clear()
        self._prefixes, self._limits = PrefixTree(self._cache.slots), None

    @property
    def limits(self) -> CacheLimits:
        self._limits = self._limits or self._budget.measure(self._cache.slot_bytes)
        return self._limits

    def _admit(self) -> None:
        """Let waiting drafts join in their order of arrival. A context's last token is left to the row's first step."""
        cache, wanted = self._cache, min(len(self._rows) + len(self._waiting), self.limits.rows)
        if wanted > cache.lanes.size:
            cache.grow_lanes(min(max(wanted, 2 * cache.lanes.size), self.limits.rows))
        headroom = sum(min(row.steps_left, _HEADROOM) for row in self._rows)
        joined: dict[PrefixNode, list[ActiveRow]] = defaultdict(list)
        chunks: list[PrefillChunk] = []
        while self._waiting and cache.lanes.free:
            draft = self._waiting[0]
            context, headroom = draft.cache_keys()[:-1], headroom + min(draft.most_tokens - len(draft.ids), _HEADROOM)
            known = self._prefixes.hold(context)
            needed = len(context) - known.length
            if not self._make_room(needed + headroom):
                if self._rows:
                    self._prefixes.release(known)
                    break
                self._grow_past_limit(needed)
            last = self._prefixes.extend(known, context[known.length :], cache.slots.take(needed))
            if last in joined:
                slots = joined[last][0].context_slots
            else:
                slots = last.all_slots()
                chunks += split_context(context, draft.request.images, last, slots, known.length, self._decoder)
            row = ActiveRow(
                self._waiting.popleft(), last, slots, int(cache.lanes.take(1)[0]), next(self._numbers), len(draft.ids)
            )
            joined[last].append(row)
            insort(self._rows, row, key=ActiveRow.order)
        self._is_full = bool(self._waiting)
        self._warn_if_cache_is_small()
        for together in group_into_passes(chunks, cache.device):
            if self._closed.is_set():
                raise RunError("the engine was closed")
            Prefill(self._decoder, together).run()
            heartbeat.beat()
        for last, rows in joined.items():
            tokens = [(row.draft.ids or row.draft.request.prompt_ids)[-1] for row in rows]
            cache.start([row.lane for row in rows], tokens, rows[0].context_slots, last.states)

    def _warn_if_cache_is_small(self) -> None:
        enough = min(_FEW_ROWS, self._budget.config.max_sequences or _FEW_ROWS)
        if self._waiting and len(self._rows) < enough and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the embedded engine has memory for %d tokens, so only %d of %d completions decode at once. To give it "
                "more, set rollout.cache_gib, or with a lag lower train.micro_batch_tokens",
                *(self.limits.slots, len(self._rows), len(self._rows) + len(self._waiting)),
            )

    def _rows_with_room(self) -> list[ActiveRow]:
        """Return the next step's rows. A full cache preempts the newest, so that the oldest always finishes."""
        rows = [row for row in self._rows if row.steps_left]
        while not self._make_room(len(rows)):
            if self._launched:  # its tokens may end some rows
                return []
            if len(rows) == 1:
                self._grow_past_limit(1)
                break
            rows.remove(newest := max(rows, key=lambda row: row.number))
            self._preempt([newest])
        return rows

    def _make_room(self, count: int) -> bool:
        """Grow the cache to its limit and evict finished sequences, until `count` slots are free. Say if they are."""
        slots = self._cache.slots
        if slots.free < count and slots.size < self.limits.slots:
            self._cache.grow_slots(
                min(max(slots.size - slots.free + self._most_slots_needed(), 2 * slots.size), self.limits.slots)
            )
        while slots.free < count and self._finished:
            self._evict()
        return slots.free >= count

    def _grow_past_limit(self, count: int) -> None:
        """Give a lone row the slots that it needs, whatever the limit."""
        slots = self._cache.slots
        if slots.free < count:
            self._cache.grow_slots(slots.size - slots.free + count + _HEADROOM)

    def _most_slots_needed(self) -> int:
        """The most slots that the rows and the next drafts can come to need. A group's requests share their list."""
        drafts = list(islice(self._waiting, self.limits.rows))
        prompts = {id(draft.request.prompt_ids): len(draft.request.prompt_ids) for draft in drafts}
        most = sum(row.steps_left for row in self._rows) + sum(draft.most_tokens for draft in drafts)
        return most + sum(prompts.values())

    def _collect(self, rows: list[ActiveRow], step: Download, version: int) -> dict[Draft, Completion]:
        ended = [
            row
            for row, token, logprob in zip(rows, *step.result(), strict=False)
            if not row.has_left and row.draft.add(token, logprob, version)
        ]
        for row in ended:
            self._note_routing(row)
            self._cache_finished(row)
        self._remove(ended)
        return {row.draft: row.draft.completion() for row in ended}

    def _cache_finished(self, row: ActiveRow) -> None:
        """Move a finished row's slots into the prefix cache, where an agent's next turn will find them."""
        if len(self._finished) == self.limits.rows:
            self._evict()
        inputs = row.draft.cache_keys()[: row.context.length + len(row.slots)]
        known = self._prefixes.hold(inputs, row.context)
        repeated = known.length - row.context.length
        last = self._prefixes.extend(known, inputs[known.length :], np.array(row.slots[repeated:], np.int64))
        del row.slots[repeated:]
        last.states = last.states or self._cache.states_of(row.lane)
        self._finished.append((row.context, last))

    def _evict(self, count: int = 1) -> None:
        """Drop the oldest finished sequences from the prefix cache."""
        oldest = [self._finished.popleft() for _ in range(count)]
        for _, last in oldest:
            self._prefixes.release(last)
        self._drop_unused_states([node for ends in oldest for node in ends])

    def _preempt(self, rows: list[ActiveRow]) -> None:
        for row in sorted(rows, key=lambda row: -row.number):
            self._note_routing(row)
            self._waiting.appendleft(row.draft)
        self._remove(rows)

    def _remove(self, rows: list[ActiveRow]) -> None:
        if not rows:
            return
        for row in rows:
            row.has_left = True
            self._prefixes.release(row.context)
            self._cache.slots.give_back(row.slots)
            self._cache.lanes.give_back([row.lane])
        self._rows, self._is_full = [row for row in self._rows if not row.has_left], False
        self._drop_unused_states([row.context for row in rows])

    def _note_routing(self, row: ActiveRow) -> None:
        """Copy the row's new expert choices into its draft. This waits for the device."""
        if self._cache.routing is not None and row.draft.request.sampling.keeps_routing:
            draft, slots = row.draft, np.concatenate([row.context_slots, np.array(row.slots, np.int64)])
            new = slots[len(draft.routing) : len(draft.request.prompt_ids) + len(draft.ids) - 1]
            draft.routing.extend(self._cache.routing[upload(new, self._cache.device)].cpu().numpy())

    def _drop_unused_states(self, nodes: Collection[PrefixNode]) -> None:
        """Drop states that no sequence ends in. Earlier turns stay cached, but a state for each would be too much."""
        if self._cache.states:
            used = {*(row.context for row in self._rows), *(node for ends in self._finished for node in ends)}
            for node in set(nodes) - used:
                node.states = {}

"""A forest as attention reads it: its spans, the keys of each query, and the queries of each key."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.kernels.transfers import upload

# An item is the work of one program: consecutive queries, and the table of their row's keys. Its five columns are
# the first query, the number of queries, where that row starts in the table, and a first and a stop position in it.
ITEM_COLUMNS = 5
_MOST_READERS = 2048  # in one item: a prompt's keys have so many that their programs would finish long after the rest


class Span(NamedTuple):
    """Consecutive queries that see all the `context` keys, and `causal_keys` up to their own place.

    The queries are the last tokens of `causal_keys`, which start earlier when another rank holds that part.
    """

    queries: range
    causal_keys: range
    context: tuple[range, ...] = ()  # the prefix, in the pieces that earlier sequences hold

    def row_length(self) -> int:
        """Return the number of tokens in the row, up to the last query."""
        return sum(map(len, self.context)) + len(self.causal_keys)

    def keys(self, window: int | None) -> list[range]:
        """The keys that any query sees, in the row's order, if each sees only its row's last `window` tokens."""
        hidden = 0 if window is None else self.row_length() - len(self.queries) - (window - 1)
        pieces = []
        for piece in (*self.context, self.causal_keys):
            if seen := piece[max(hidden, 0) :]:
                pieces.append(seen)
            hidden -= len(piece)
        return pieces


class Lookahead(NamedTuple):
    """Consecutive queries of one block, and the block's keys after the first one's own. Query i sees `keys[i:]`."""

    queries: range
    keys: range


class Readers(NamedTuple):
    """The queries that see each key. Tokens lie in depth-first order, so those queries are consecutive."""

    ranges: torch.Tensor  # [keys, 3]: the first query, the stop query, and the key's position in its row
    items: torch.Tensor  # [items, 3]: the first key of a block, a first query and a stop query


class Paths:
    """A forest's tables. Each is built on the host when a layer first asks for it, and serves the other layers too."""

    def __init__(
        self, spans: Sequence[Span], device: torch.device, slots: np.ndarray | None = None, blocks: Sequence[range] = ()
    ) -> None:
        """`spans` cover the queries in order. With `slots`, key i lies at `slots[i]` of a cache.

        `blocks` are sorted, disjoint ranges of keys, such as an image's. A query whose own key is in one also sees
        the later keys of that block, even those beyond its span. A row that has one token of a block has them all.
        """
        self.spans, self._device, self._slots, self._blocks = spans, device, slots, blocks
        self._later_keys = [self._rest_of_block(span.causal_keys[-1]) for span in spans]
        self._row_lengths = [span.row_length() + len(keys) for span, keys in zip(spans, self._later_keys, strict=True)]
        self.longest = max(self._row_lengths)
        self._query_items: dict[int, torch.Tensor] = {}
        self._readers: dict[tuple[int, int, int | None], Readers] = {}

    @cached_property
    def slots(self) -> torch.Tensor | None:
        return None if self._slots is None else self._upload(self._slots)

    @cached_property
    def table(self) -> torch.Tensor:
        """Where the keys of each span's row lie, from its first token on. The rows follow each other."""
        rows = zip(self.spans, self._later_keys, strict=True)
        pieces = (piece for span, later in rows for piece in (*span.context, span.causal_keys, later) if piece)
        keys = np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])
        return self._upload(keys if self._slots is None else self._slots[keys])

    @cached_property
    def positions(self) -> torch.Tensor:
        """The position of each query in its row."""
        return self._upload(self._positions)

    @cached_property
    def lookaheads(self) -> list[Lookahead]:
        """The queries that see later keys."""
        found = []
        for span in self.spans if self._blocks else ():
            own = span.causal_keys[-len(span.queries) :]
            first, stop = (bisect_right(self._blocks, key, key=lambda block: block.start) for key in (own[0], own[-1]))
            for block in self._blocks[max(first - 1, 0) : stop]:
                if keys := range(max(block.start, own.start), min(block.stop - 1, own.stop)):
                    queries = span.queries[keys.start - own.start : keys.stop - own.start]
                    found.append(Lookahead(queries, range(keys.start + 1, block.stop)))
        return found

    @cached_property
    def reaches(self) -> torch.Tensor | None:
        """The position of the last key that each query sees. None if that is always its own."""
        if not self.lookaheads:
            return None
        reaches = self._positions.copy()
        for queries, keys in self.lookaheads:
            reaches[queries.start : queries.stop] = reaches[queries.start] + len(keys)
        return self._upload(reaches)

    def query_items(self, height: int) -> torch.Tensor:
        """Return items of at most `height` queries. The costliest come first, so that the cheap ones fill the gaps."""
        if height not in self._query_items:
            items, offset = [], 0
            for span, length in zip(self.spans, self._row_lengths, strict=True):
                items += [(at, min(height, span.queries.stop - at), offset, 0, 0) for at in span.queries[::height]]
                offset += length
            table = np.array(items)
            self._query_items[height] = self._upload(table[np.argsort(-self._positions[table[:, 0]], kind="stable")])
        return self._query_items[height]

    def readers(self, keys: int, block: int, window: int | None) -> Readers:
        """Return the queries that see each key. With a window, a range may also hold some that are too far from it."""
        if (keys, block, window) not in self._readers:
            ranges, blocks = self._reader_ranges(keys, window), np.arange(0, keys, block)
            firsts, stops = np.minimum.reduceat(ranges[:, 0], blocks), np.maximum.reduceat(ranges[:, 1], blocks)
            items = [
                (key, start, min(start + _MOST_READERS, stop))
                for key, first, stop in zip(blocks.tolist(), firsts.tolist(), stops.tolist(), strict=True)
                for start in range(first, stop, _MOST_READERS)
            ]
            items.sort(key=lambda item: item[1] - item[2])
            self._readers[keys, block, window] = Readers(self._upload(ranges), self._upload(np.array(items)))
        return self._readers[keys, block, window]

    @cached_property
    def _positions(self) -> np.ndarray:
        return np.concatenate([np.arange(-len(span.queries), 0) + span.row_length() for span in self.spans])

    def _reader_ranges(self, keys: int, window: int | None) -> np.ndarray:
        firsts, stops, positions = np.full(keys, self.spans[-1].queries.stop), np.zeros(keys, int), np.zeros(keys, int)
        for span in self.spans:
            queries, length = span.queries, span.row_length()
            seen = np.concatenate([np.arange(piece.start, piece.stop) for piece in span.keys(window)])
            back = np.arange(-len(seen), 0)  # from the row's end
            positions[seen] = length + back
            firsts[seen] = np.minimum(firsts[seen], np.maximum(queries.stop + back, queries.start))
            stops[seen] = queries.stop + np.minimum(back + (window or length), 0)
        for queries, later in self.lookaheads:
            seen = np.arange(later.start, later.stop)
            positions[seen] = self._positions[queries.start] + 1 + seen - later.start
            firsts[seen], stops[seen] = np.minimum(firsts[seen], queries.start), np.maximum(stops[seen], queries.stop)
        return np.stack([firsts, stops, positions], 1)

    def _rest_of_block(self, key: int) -> range:
        """Return the keys after `key` in its block, if it is in one."""
        count = bisect_right(self._blocks, key, key=lambda block: block.start)
        return range(key + 1, self._blocks[count - 1].stop if count else 0)

    def _upload(self, table: np.ndarray) -> torch.Tensor:
        return upload(table.astype(np.int32), self._device)

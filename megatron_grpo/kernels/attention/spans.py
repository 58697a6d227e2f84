"""How attention is told the shape of a forest."""

from typing import NamedTuple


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

"""A draft while it is in the batch."""

from dataclasses import dataclass, field

from megatron_grpo.engines.embedded.cache import Slots
from megatron_grpo.engines.embedded.draft import Draft
from megatron_grpo.engines.embedded.prefixes import Node


@dataclass(eq=False, slots=True)
class ActiveRow:
    draft: Draft
    context: Node  # all but the last of the tokens that the draft had when it joined
    context_slots: Slots
    lane: int
    number: int  # in the order of joining
    drawn: int  # tokens of the draft that steps have been launched for. The newest may not have arrived
    slots: list[int] = field(default_factory=list)  # those that its own steps have filled
    has_left: bool = False
    neighbour: Node | None = None  # the context of the row before it, when that was last compared
    common: int = 0  # the length of the prefix that those two contexts share

    @property
    def steps_left(self) -> int:
        return self.draft.most_tokens - self.drawn

    def order(self) -> bytes:
        """Return a sort key that makes neighbours of the rows that share a prefix."""
        return self.context_slots.tobytes()

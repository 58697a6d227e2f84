"""What the training loop asks of its rollouts."""

from dataclasses import dataclass, field
from typing import Protocol

from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.records import Group


@dataclass(frozen=True)
class Position:
    """How far a run has drawn. With the seed, this is all of its random state."""

    next_draw: int = 0
    untrained: list[int] = field(default_factory=list)  # earlier draws that are still to be trained on
    # The finished ones that this leader holds, by draw. Those that no leader holds are generated again.
    held: dict[int, Group] = field(default_factory=dict)
    first_draw: int = 0  # of this `data.stage`


class RolloutSource(Protocol):
    """Every method but `position` is collective."""

    def collect(self, step: int) -> Rollouts | None:
        """The step's scored groups; or None, if a stop was asked for before they began, or they outlast its grace."""

    def wait_for_pending(self) -> None:
        """Wait until every drawn group has finished. Once a stop's grace is over, it gives the rest up."""

    def position(self) -> Position:
        """How far the run has drawn, for a checkpoint."""

    def gather_metrics(self) -> dict[str, float]:
        """Metrics of the step that was collected last, beyond what its groups show."""

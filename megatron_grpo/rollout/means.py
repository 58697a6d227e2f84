"""Means over episodes, some of which were lost and have no value."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple


class Tally(NamedTuple):
    """What `checkpoint.best` needs to compare two means that left different episodes out."""

    mean: float  # of the episodes that have a value
    lowest: float
    highest: float
    present: int
    missing: int

    def with_missing_at(self, value: float) -> float:
        if not self.missing:
            return self.mean
        return (self.mean * self.present + value * self.missing) / (self.present + self.missing)


class EpisodeValues(NamedTuple):
    """One quantity, over the episodes that it applies to."""

    found: Sequence[float]
    episodes: int
    lost: int  # those with no value because something failed, or because they have no reward
    skipped: int = 0  # those that a function gave None, and another function scored

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "EpisodeValues":
        """Each None is a lost episode."""
        values = list(values)
        found = [float(value) for value in values if value is not None]
        return cls(found, len(values), len(values) - len(found))

    def mean(self) -> float | None:
        return fmean(self.found) if self.found else None

    def mean_with_lost(self, lower_is_better: bool) -> float | None:
        """A lost episode counts as 0, or as the worst value if that is worse."""
        if not self.found:
            return None
        worst = (max if lower_is_better else min)(0.0, *self.found)
        return fmean([*self.found, *[worst] * self.lost])

    def tally(self) -> Tally:
        missing = self.lost + self.skipped
        return Tally(fmean(self.found), min(self.found), max(self.found), self.episodes - missing, missing)

"""Which draws are under way, and which a step trains on. Pure, and the same on every rank.

A draw's version is that of the oldest weights that it may hold a token of. Invariants, if `admit` is never asked for
more than the steps up to `version + lag + 1` can train:
- No draw is trained more than `lag` steps after its version's own step, `version + 1`.
- A draw leaves only through `remove`, and each is handed out until then.
- Once all draws have finished, `choose` has an answer.
"""

from collections.abc import Iterable


class Buffer:
    def __init__(self, groups_per_step: int, lag: int, next_draw: int, untrained: Iterable[int] = ()) -> None:
        self.next_draw = next_draw
        self._size, self._lag = groups_per_step, lag
        self._owed = set(untrained)  # drawn before, and neither running nor finished
        self._running: dict[int, int] = {}  # the version of each
        self._finished: dict[int, int] = {}

    @property
    def untrained(self) -> list[int]:
        return sorted([*self._owed, *self._running, *self._finished])

    @property
    def running(self) -> int:
        return len(self._running)

    def admit(self, steps: int, version: int) -> list[int]:
        """The draws to start, until `steps` steps' worth are running or finished. Those given up earlier go first."""
        missing = max(0, steps * self._size - len(self._running) - len(self._finished))
        draws = sorted(self._owed)[:missing]
        self._owed.difference_update(draws)
        fresh = range(self.next_draw, self.next_draw + missing - len(draws))
        self.next_draw = fresh.stop
        self._running |= dict.fromkeys(draws := [*draws, *fresh], version)
        return draws

    def finish(self, draw: int, version: int) -> None:
        self._owed.discard(draw)
        self._running.pop(draw, None)
        self._finished[draw] = version

    def give_up(self) -> None:
        """The running draws will be started again."""
        self._owed.update(self._running)
        self._running.clear()

    def choose(self, step: int) -> list[int] | None:
        """The oldest finished draws; or None while too few have finished, or one that is left would grow too old."""
        finished = sorted(self._finished, key=lambda draw: (self._finished[draw], draw))
        chosen, passed_over = finished[: self._size], finished[self._size :]
        left = sorted([*(self._finished[draw] for draw in passed_over), *self._running.values()])
        in_time = all(step + place // self._size <= version + self._lag for place, version in enumerate(left))
        return sorted(chosen) if len(chosen) == self._size and in_time else None

    def remove(self, draws: Iterable[int]) -> None:
        for draw in draws:
            del self._finished[draw]

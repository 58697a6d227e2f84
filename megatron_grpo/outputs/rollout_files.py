"""Write the rollouts files of steps and evaluations. Leaders encode their groups, and the first rank joins them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Self

from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.checkpoint.background import Background
from megatron_grpo.errors import writing
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.outputs.joined_file import JoinedFile, all_or_none
from megatron_grpo.parallel.ranks import Channel, Ranks
from megatron_grpo.records import Group
from megatron_grpo.rollout.evaluation import SaveGroup
from megatron_grpo.rollout.files import format_group


class RolloutWriter:
    """Collective. It is at most one step behind, and leaving its block waits for that step."""

    def __init__(self, folder: RunFolder, ranks: Ranks, most_groups: int | None) -> None:
        self._folder, self._most_groups = folder, most_groups
        self._channel, self._background = Channel(ranks), Background("rollouts file")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt) and self._channel.size > 1:  # its peers may be gone
            return
        self._background.join()
        if error is None:
            self._background.raise_if_failed()
            self._channel.close()

    @property
    def written(self) -> Future[None]:
        """Done once every step so far is durable."""
        return self._background.latest

    def write(self, step: int, rollouts: Rollouts, advantages: Sequence[float]) -> None:
        if self._most_groups != 0:
            self._background.start(partial(self._write, step, rollouts, advantages))

    def _write(self, step: int, rollouts: Rollouts, advantages: Sequence[float]) -> None:
        starts = rollouts.first_episodes
        kept, path = range(len(rollouts.headers))[: self._most_groups], self._folder.rollouts_file(step)
        is_thinned = len(kept) < len(rollouts.headers)
        with JoinedFile(self._folder, path, self._channel) as file:
            with all_or_none(self._channel), writing(path):
                for number, group in sorted(rollouts.held.items()):
                    if number in kept:
                        of_group = advantages[starts[number] : starts[number + 1]]
                        file.add(number, format_group(step, number, group, of_group, is_thinned))
            file.publish()


@contextmanager
def saving_completions(
    folder: RunFolder, ranks: Ranks, most_groups: int | None, step: int, name: str
) -> Iterator[SaveGroup]:
    """Collective. A group goes to the disk as soon as it is scored, as a whole set may not fit in memory."""

    def save(number: int, group: Group) -> None:
        if most_groups is None or number < most_groups:
            file.add(number, format_group(step, number, group))

    with JoinedFile(folder, folder.evaluation_file(name, step), ranks) as file:
        yield save
        if most_groups != 0:
            file.publish()

"""Write the rollouts files of steps and evaluations. Lines meet on the disk, so no text passes between ranks."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self

from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.background import Background
from megatron_grpo.errors import RunError, writing
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.ranks import Channel, Ranks
from megatron_grpo.records import Group
from megatron_grpo.rollout.evaluation import SaveGroup
from megatron_grpo.rollout.files import format_group
from megatron_grpo.rollout.stored_images import ImageFolder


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
        images = ImageFolder(self._folder.images, path)
        with JoinedFile(self._folder, path, self._channel) as file:
            with all_or_none(self._channel), writing(path):
                for number, group in sorted(rollouts.held.items()):
                    if number in kept:
                        of_group = advantages[starts[number] : starts[number + 1]]
                        file.add(number, format_group(step, number, group, of_group, is_thinned, images))
            file.publish()


@contextmanager
def saving_completions(
    folder: RunFolder, ranks: Ranks, most_groups: int | None, step: int, name: str
) -> Iterator[SaveGroup]:
    """Collective. A group goes to the disk as soon as it is scored, as a whole set may not fit in memory."""

    def save(number: int, group: Group) -> None:
        if most_groups is None or number < most_groups:
            file.add(number, format_group(step, number, group, images=images))

    images = ImageFolder(folder.images, path := folder.evaluation_file(name, step))
    with JoinedFile(folder, path, ranks) as file:
        yield save
        if most_groups != 0:
            file.publish()


class JoinedFile:
    """Each rank adds its groups to a hidden share, in rising order. Leaving the block removes the share."""

    def __init__(self, folder: RunFolder, path: Path, ranks: Ranks | Channel) -> None:
        self._folder, self._path, self._ranks = folder, path, ranks
        self._share: BinaryIO | None = None
        self._sizes: dict[int, int] = {}  # in bytes, by group

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._share:
            with suppress(OSError):  # what did not fit on the disk, which has been reported
                self._share.close()
            self._share_of(self._ranks.rank).unlink(missing_ok=True)

    def add(self, number: int, lines: Iterable[bytes]) -> None:
        with writing(self._path):
            if not self._share:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._share = self._share_of(self._ranks.rank).open("wb")
            self._sizes[number] = self._share.write(b"".join(lines))
        heartbeat.beat()

    def publish(self) -> None:
        """Collective. The first rank joins the shares, in the order of the groups."""
        with all_or_none(self._ranks), writing(self._path):
            if self._share:
                self._share.close()
        sizes = self._ranks.gather(self._sizes)
        with all_or_none(self._ranks):
            if self._ranks.is_first:
                self._folder.make_way(self._path)
                durable.write_bytes(self._path, self._in_order(sizes))

    def _share_of(self, rank: int) -> Path:
        return durable.partial(self._path.with_name(f"{self._path.name}.{rank}"))

    def _in_order(self, sizes: Sequence[dict[int, int]]) -> Iterator[bytes]:
        holders = {number: rank for rank, held in enumerate(sizes) for number in held}
        with ExitStack() as stack:
            shares = {rank: stack.enter_context(self._share_of(rank).open("rb")) for rank in set(holders.values())}
            for number, rank in sorted(holders.items()):
                yield shares[rank].read(sizes[rank][number])
                heartbeat.beat()


@contextmanager
def all_or_none(ranks: Ranks | Channel) -> Iterator[None]:
    """All ranks end a stage together, and if it failed on any, all raise."""
    cause = None
    try:
        yield
    except RunError as error:
        cause = str(error)
    if causes := [cause for cause in ranks.gather(cause) if cause]:
        raise RunError(causes[0])

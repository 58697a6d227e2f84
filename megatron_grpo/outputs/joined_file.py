"""One file of the groups that several leaders hold. Their lines meet on the disk, so no text passes between ranks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from megatron_grpo.checkpoint import durable
from megatron_grpo.errors import RunError, writing
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.ranks import Channel, Ranks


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

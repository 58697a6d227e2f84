"""A run's `checkpoints/` folder: find the newest whole checkpoint, save one, and remove old ones."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.best import marked_steps
from megatron_grpo.checkpoint.manifest import (
    MANIFEST,
    DamagedCheckpoint,
    Manifest,
    find_damage,
    folder_name,
    measure,
    newest_first,
    read_manifest,
    readable_checkpoints,
)
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel.ranks import Channel

logger = logging.getLogger(__name__)

_LARGE_BYTES = 1 << 24


class CheckpointStore:
    """Every method is collective, and all ranks must see the same files."""

    def __init__(self, folder: Path, ranks: Channel) -> None:
        self._folder, self._ranks = folder, ranks

    def newest_whole(self) -> tuple[Path, Manifest] | None:
        ranks = self._ranks
        damaged: dict[Path, DamagedCheckpoint] = {}
        for folder in ranks.from_first(newest_first(self._folder) if ranks.is_first else None):
            try:
                manifest = self._verify(folder)
            except DamagedCheckpoint as error:
                damaged[folder] = error
                continue
            if folder.name != (name := folder_name(manifest.step)):  # it would outlive, and displace, newer ones
                raise InputError(f"{folder} holds step {manifest.step}; name it {name}, or move it away")
            if ranks.is_first:
                for path, damage in damaged.items():
                    kept = _mark_damaged(path)
                    logger.warning("%s. It is now %s; falling back to step %d", damage, kept.name, manifest.step)
            return folder, manifest
        if damaged:
            first = next(iter(damaged.values()))
            raise InputError(f"{first}. There is no whole one; move {self._folder} away to start again")
        return None

    def save(self, manifest: Manifest, write: Callable[[Path], None], keep: int) -> None:
        """`write` fills a folder, on all ranks. Older checkpoints go only once this one is whole and on disk."""
        ranks = self._ranks
        final = self._folder / folder_name(manifest.step)
        folder = durable.partial(final)
        with self._all_or_none(final):
            if ranks.is_first:
                self._folder.mkdir(exist_ok=True)
                durable.clear_leftovers(self._folder, r"step-\d{6,}")
                folder.mkdir()
        with self._all_or_none(final):
            write(folder)
        with self._all_or_none(final):
            names = durable.file_names(folder) if ranks.is_first else None
        names_to_measure = self._share_of(ranks.from_first(names))
        with self._all_or_none(final):
            sums = {name: measure(folder / name) for name in names_to_measure}
        files = {name: value for share in ranks.gather(sums) for name, value in share.items()}
        with self._all_or_none(final):
            if ranks.is_first:
                (folder / MANIFEST).write_text(manifest.model_copy(update={"files": files}).to_json())
                if os.path.lexists(final):  # someone made it while the run went on
                    logger.warning("%s was in the way, and is now %s", final, _mark_damaged(final).name)
                durable.publish_folder(folder, final)
        if ranks.is_first:
            prune(self._folder, keep)

    @contextmanager
    def _all_or_none(self, final: Path) -> Iterator[None]:
        """One stage of a save. All ranks end it together, and if it failed on any, all raise."""
        cause = None
        try:
            yield
        except (OSError, CheckpointException) as error:
            cause = _cause(error)
        if causes := [cause for cause in self._ranks.gather(cause) if cause]:
            shutil.rmtree(durable.partial(final), ignore_errors=True)  # the disk may be full
            raise RunError(f"cannot save {final}: {causes[0]}. Earlier checkpoints are untouched")

    def _verify(self, folder: Path) -> Manifest:
        try:
            manifest = read_manifest(folder)
            damage = find_damage(folder, manifest, self._share_of(sorted(manifest.files)))
        except DamagedCheckpoint as error:
            damage = error.cause
        if causes := [cause for cause in self._ranks.gather(damage) if cause]:
            raise DamagedCheckpoint(folder, causes[0])
        return manifest

    def _share_of(self, names: list[str]) -> list[str]:
        return names[self._ranks.rank :: self._ranks.size]


def _mark_damaged(path: Path) -> Path:
    target, numbers = path.with_name(f"damaged-{path.name}"), count(2)
    while os.path.lexists(target):
        target = path.with_name(f"damaged-{path.name}.{next(numbers)}")
    return path.rename(target)


def _cause(error: BaseException) -> str:
    """Torch wraps each rank's exception, and its zip writer reports a full disk as an unexpected position."""
    if isinstance(error, CheckpointException):
        rank, (inner, _) = min(error.failures.items())
        text = str(inner) or type(inner).__name__
        full = re.search(r"unexpected pos|write failed", text)
        return f"{'the write was cut short; is the disk full?' if full else text} (rank {rank})"
    return str(error)


def prune(checkpoints: Path, keep: int) -> None:
    """Remove all checkpoints but the `keep` newest and those that are marked as best."""
    spared = marked_steps(checkpoints)
    ours = [(path, found) for path, found in readable_checkpoints(checkpoints) if path.name == folder_name(found.step)]
    for folder, manifest in ours[keep:]:
        if manifest.step in spared:
            continue
        if folder.is_symlink():
            folder.unlink()
        else:
            _remove(folder, manifest)


def _remove(folder: Path, manifest: Manifest) -> None:
    entries = sorted(folder.rglob("*"), reverse=True)  # a folder's files come before it
    own_folders = {folder / parent for name in manifest.files for parent in Path(name).parents}
    removable = [
        path
        for path in entries
        if not path.is_symlink() and (path in own_folders or _is_intact(path, folder, manifest))
    ]
    if len(removable) + 1 == len(entries):  # and the manifest
        durable.remove_folder(folder)
        return
    for path in removable:
        with suppress(OSError):  # a folder that is not empty
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()
    (folder / MANIFEST).unlink()  # last, so that the next save goes on after a kill
    logger.warning("%s is pruned, except for the files that were added to it or changed in it", folder)


def _is_intact(path: Path, folder: Path, manifest: Manifest) -> bool:
    saved = manifest.files.get(str(path.relative_to(folder)))
    if saved is None or not path.is_file() or path.stat().st_size != saved[0]:
        return False
    # Reading all tensors again would double a save's time, so they are read only if they were touched since.
    untouched = path.stat().st_ctime_ns <= (folder / MANIFEST).stat().st_ctime_ns
    return (saved[0] > _LARGE_BYTES and untouched) or measure(path) == saved

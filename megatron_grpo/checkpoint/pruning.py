"""Remove old checkpoints, and nothing that someone else has put into them or among them."""

import logging
from contextlib import suppress
from pathlib import Path

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.best import marked_steps
from megatron_grpo.checkpoint.manifest import MANIFEST, Manifest, folder_name, measure, readable_checkpoints

logger = logging.getLogger(__name__)

_LARGE_BYTES = 1 << 24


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

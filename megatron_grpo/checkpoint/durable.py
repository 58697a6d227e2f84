"""Changes to files that happen whole or not at all, and survive a power cut once they return."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_grpo.errors import writing


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial(path: Path) -> Path:
    """Where `path` is built. Nothing reads from there."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def building(path: Path, draft: Path) -> Iterator[Path]:
    """A block that makes `path` from `draft`. A failure names `path`, and gives the draft's room back."""
    with writing(path):
        remove(draft)
        try:
            yield draft
        finally:
            remove(draft)


def write_bytes(path: Path, parts: Iterable[bytes]) -> None:
    with building(path, partial(path)) as draft:
        with draft.open("wb") as file:
            file.writelines(parts)
        sync(draft)
        draft.replace(path)
        sync(path.parent)


def publish_folder(draft: Path, path: Path) -> None:
    """Give `draft` the name `path`, which must be free."""
    for child in [*draft.rglob("*"), draft]:
        sync(child)
    draft.rename(path)
    sync(path.parent)


def publish_model_into(draft: Path, folder: Path) -> None:
    """Move a model's files in among those of `folder`. Its config goes last, so that nothing loads half a model."""
    for name in sorted(file_names(draft), key=lambda name: name in ("config.json", "adapter_config.json")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        sync(draft / name)
        shutil.move(draft / name, folder / name)  # `folder` may be a mounted volume
        sync((folder / name).parent)
    sync(folder.parent)


def file_names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def remove_folder(path: Path) -> None:
    """Rename the folder first, so that a half-removed one is never taken for a complete one."""
    doomed = path.with_name(f".{path.name}.removed")
    remove(doomed)
    path.rename(doomed)
    remove(doomed)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it exists. Removing a symbolic link leaves its target."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def clear_leftovers(folder: Path, names: str) -> None:
    """Remove what a killed process was building or removing, among names that match the regular expression."""
    for path in folder.iterdir():
        if re.fullmatch(rf"\.({names})\.(partial|removed)", path.name):
            remove(path)

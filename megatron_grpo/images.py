"""An image, and its place among the tokens of a row or a request."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ALIVE: "WeakValueDictionary[str, Image]" = WeakValueDictionary()
_LOCK = threading.Lock()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Image:
    """An image file. Make it with `of`: a process then has one object for it, and its features last as long as that."""

    data: bytes = field(repr=False)
    digest: str

    @staticmethod
    def of(data: bytes) -> "Image":
        digest = digest_of(data)
        with _LOCK:
            return _ALIVE.setdefault(digest, Image(data, digest))

    def __reduce__(self) -> tuple[Any, ...]:
        return Image.of, (self.data,)


class PlacedImage(NamedTuple):
    """Only these tokens are an image's. A placeholder id anywhere else is an ordinary token."""

    image: Image
    runs: tuple[range, ...]  # its placeholders, counted from the prompt's first token. Each tile has a run
    grid: tuple[int, int] | None = None  # their rows and columns, in a model whose rope reads those

    @property
    def tokens(self) -> int:
        return sum(map(len, self.runs))

    @property
    def places(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(run.start, run.stop) for run in self.runs])


def token_keys(ids: ArrayLike, images: Sequence[PlacedImage], inputs: Sequence[np.ndarray] = ()) -> NDArray[np.int64]:
    """The ids, with a negative hash of its image for each placeholder. So other images never share a prefix.

    The hash covers the run's `inputs` too. Rows must not fork inside a run, whose tokens may see later ones.
    """
    keys = np.array(ids, np.int64)
    for placed in images:
        for run in placed.runs:
            fed = (each[run.start : run.stop].tobytes() for each in inputs)
            digest = hashlib.blake2b(b"".join([placed.image.digest.encode(), *fed]), digest_size=8).digest()
            keys[run.start : run.stop] = -1 - (int.from_bytes(digest) >> 1)
    return keys


def rope_positions(length: int, images: Sequence[PlacedImage]) -> NDArray[np.int64]:
    """Each token's time, row and column, as Qwen counts them. An image takes as many places as its longer side."""
    positions = np.repeat(np.arange(length)[:, None], 3, 1)
    for placed in images:
        if placed.grid and (run := placed.runs[0]).start < length:
            cells = np.stack([np.zeros(len(run), int), *np.divmod(np.arange(len(run)), placed.grid[1])], 1)
            positions[run.start : run.stop] = positions[run.start] + cells
            positions[run.stop :] -= len(run) - max(placed.grid)
    return positions

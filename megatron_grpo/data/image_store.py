"""Keep a data set's images on disk until they are drawn: in their own files, or else in one temporary file."""

import io
import os
import re
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from megatron_grpo.chat.image_files import header_size, is_picture, reading, upright
from megatron_grpo.chat.image_parts import bytes_of, content_of
from megatron_grpo.errors import writing
from megatron_grpo.images import digest_of
from megatron_grpo.records import UnreadImage

_URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _InFile(UnreadImage):
    folder: Path
    written: str  # as the row has it, so that the data may move

    def __str__(self) -> str:
        return self.written

    def read(self) -> bytes:
        return (self.folder / self.written).read_bytes()


@dataclass(frozen=True, slots=True)
class _InStore(UnreadImage):
    store: "ImageStore"
    offset: int
    length: int

    def __str__(self) -> str:
        return self.digest

    def read(self) -> bytes:
        return self.store.read(self.offset, self.length)


class ImageStore:
    """Parquet cannot be read by row, so images that lie in the data are copied out of it, each distinct one once."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._known: dict[str, UnreadImage] = {}  # by digest

    def add(self, value: Any, folder: Path) -> UnreadImage:
        """Only its header is checked. A path is relative to `folder`. Raises ValueError."""
        content = content_of(value)
        if is_picture(content):  # known by its pixels, as another version of Pillow writes another PNG
            content = upright(content)
            return self._copied(digest_of(repr(content.size).encode() + content.tobytes()), content)
        if (data := bytes_of(content)) is not None:
            return self._copied(digest_of(data), data)
        if not isinstance(content, str | os.PathLike):
            raise ValueError(f"an image is a path, bytes, a data: URL or a PIL object, not {value!r:.60}")
        return self._in_file(os.fspath(content).strip(), folder)

    def read(self, offset: int, length: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), length, offset)

    def _copied(self, digest: str, content: Any) -> UnreadImage:
        if digest not in self._known:
            data = bytes_of(content) or b""
            size = header_size(io.BytesIO(data))
            with writing(Path(tempfile.gettempdir())):
                if not self._file:
                    self._file = tempfile.TemporaryFile(prefix="megatron-grpo-images-")  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                self._known[digest] = _InStore(digest, size, self, self._file.tell(), len(data))
                self._file.write(data)
                self._file.flush()
        return self._known[digest]

    def _in_file(self, written: str, folder: Path) -> UnreadImage:
        if written.startswith("file://"):
            written = unquote(written.removeprefix("file://"))
        elif _URL.match(written):
            raise ValueError(
                f"the image {written:.200} is a URL, and nothing is fetched; download it, and give its path"
            )
        path = os.path.abspath(folder / written)
        if (digest := digest_of(os.fsencode(path))) not in self._known:
            with reading(folder / written) as file:
                self._known[digest] = _InFile(digest, header_size(file), folder, written)
        return self._known[digest]

"""A text file's lines, however it was encoded or compressed, within the limits on size."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_grpo.errors import InputError

MAX_FILE_BYTES = 4 << 30
MAX_EXPANSION = 200  # of a gzip file, once it is past _SMALL_BYTES
_SMALL_BYTES = 16 << 20


def read_head(path: Path) -> bytes:
    with _open_bytes(path) as file:
        return file.read(256)


def read_lines(path: Path, longest: int) -> Iterator[str]:
    with open_text(path) as file:
        yield from checked_lines(file, path, longest)


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    with _open_bytes(path) as file:
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))


def checked_lines(file: io.TextIOWrapper, path: Path, longest: int) -> Iterator[str]:
    """Lines end at LF, CRLF or CR, and nowhere else: U+2028 is text. `longest` counts characters."""
    number = 1
    try:
        while line := file.readline(longest + 1):
            if len(line) > longest:
                raise InputError(f"{path}:{number}: a line may hold {longest:,} characters at most")
            yield line
            number += 1
    except UnicodeDecodeError as error:
        number += len(error.object[: error.start + 1].splitlines()) - 1  # the decoder reads ahead
        raise InputError(f"{path}:{number}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield io.BufferedReader(_Gunzip(file, path), 1 << 16) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: this gzip file is damaged: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


class _Gunzip(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, path: Path) -> None:
        self._file, self._path, self._stream = file, path, gzip.GzipFile(fileobj=file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        if self._stream.tell() > min(MAX_FILE_BYTES, max(_SMALL_BYTES, MAX_EXPANSION * self._file.tell())):
            raise InputError(
                f"{self._path}: a gzip file may expand {MAX_EXPANSION} times, to {MAX_FILE_BYTES >> 30} GiB at most"
            )
        return count

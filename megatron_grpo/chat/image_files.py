"""Between an image file's bytes, and its size and pixels."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from megatron_grpo.records import UnreadImage

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 80_000_000
MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")  # how PNG, JPEG, GIF and WebP files begin

Size = tuple[int, int]  # width and height

_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # in EXIF
_SIZES: "WeakKeyDictionary[Image, Size]" = WeakKeyDictionary()


def decode(image: Image) -> "PIL.Image.Image":
    """Upright and in RGB, as transformers' `load_image` gives it."""
    with _opened(io.BytesIO(image.data)) as picture:
        return upright(picture)


def upright(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    from PIL import ImageOps

    _check_size(picture)
    return ImageOps.exif_transpose(picture).convert("RGB")


def decoded_size(image: Image) -> Size:
    """The first call for an image decodes it, and so refuses a damaged one."""
    if image not in _SIZES:
        _SIZES[image] = decode(image).size
    return _SIZES[image]


def size_of(image: Image | UnreadImage) -> Size:
    return decoded_size(image) if isinstance(image, Image) else image.size


def header_size(file: IO[bytes]) -> Size:
    """The upright size, without decoding."""
    import PIL.Image

    with _opened(file) as picture:
        # A PNG's own `getexif` decodes it.
        is_sideways = PIL.Image.Image.getexif(picture).get(_ORIENTATION) in _SIDEWAYS and picture.format != "TIFF"
        return (picture.height, picture.width) if is_sideways else picture.size


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """The open file. Any failure in the block names it."""
    if not os.path.isfile(path):
        raise InputError(f"there is no image file {path!s:.300}")
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, InputError) as error:
        raise InputError(f"{path}: {error}") from error


def format_of(image: Image) -> str:
    """Such as `png` or `jpeg`."""
    with _opened(io.BytesIO(image.data)) as picture:
        return "jpeg" if picture.format == "MPO" else str(picture.format).lower()


def is_picture(value: Any) -> bool:
    """Whether it is a PIL object. A run on text does not import Pillow to find out."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def to_png(picture: "PIL.Image.Image") -> bytes:
    """A file that decodes to the pixels that `load_image` gives for this object."""
    plain = upright(picture)
    plain.info = {}
    plain.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _check_size(picture: "PIL.Image.Image") -> None:
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise InputError(f"the image is {picture.width} x {picture.height}, and may have 1 to {MAX_PIXELS:,} pixels")


@contextmanager
def _opened(file: IO[bytes]) -> Iterator["PIL.Image.Image"]:
    """The picture with only its header read."""
    import PIL.Image

    try:
        with PIL.Image.open(file) as picture:
            _check_size(picture)
            if picture.format == "EPS":  # Pillow would hand it to Ghostscript
                raise InputError("the image is PostScript, which is a program; convert it to PNG")
            yield picture
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise InputError(f"the image is far too large, and may have 1 to {MAX_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise InputError("the image is damaged, or in no format that Pillow reads") from None
    except Exception as error:  # each format's reader raises what it likes
        raise InputError(f"the image is damaged: {error}") from error

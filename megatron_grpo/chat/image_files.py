"""From an image file's bytes to its size and its pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from megatron_grpo.errors import InputError
from megatron_grpo.images import Image

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 80_000_000

Size = tuple[int, int]  # width and height


def decode(image: Image) -> "PIL.Image.Image":
    """Upright and in RGB, as transformers' `load_image` gives it."""
    from PIL import ImageOps

    with _opened(io.BytesIO(image.data)) as picture:
        return ImageOps.exif_transpose(picture).convert("RGB")


@contextmanager
def _opened(file: IO[bytes]) -> Iterator["PIL.Image.Image"]:
    """The picture with only its header read."""
    import PIL.Image

    too_large = f"the image has more than {MAX_PIXELS:,} pixels; scale it down"
    try:
        with PIL.Image.open(file) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise InputError(f"at {picture.width} x {picture.height}, {too_large}")
            if picture.format == "EPS":  # Pillow would hand it to Ghostscript
                raise InputError("the image is PostScript, which is a program; convert it to PNG")
            yield picture
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise InputError(too_large) from None
    except PIL.UnidentifiedImageError:
        raise InputError("the image is damaged, or in no format that Pillow reads") from None
    except Exception as error:  # each format's reader raises what it likes
        raise InputError(f"the image is damaged: {error}") from error

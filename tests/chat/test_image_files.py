import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from transformers.image_utils import load_image

from megatron_grpo.chat.image_files import MAX_PIXELS, decode, header_size, to_png
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from tests.support.tiny_vision import png

NOISE = np.random.default_rng(0).integers(0, 256, (6, 10, 4), np.uint8)
RGB = PIL.Image.fromarray(NOISE[..., :3])


def saved(picture, kind, orientation=None, **options):
    if orientation:
        options["exif"] = PIL.Image.Exif()
        options["exif"][0x0112] = orientation
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


FILES = {
    **{f"{kind} turned {way}": saved(RGB, kind, way) for kind in ("JPEG", "PNG", "WEBP", "TIFF") for way in (3, 6, 7)},
    "alpha": saved(PIL.Image.fromarray(NOISE), "PNG"),
    "a transparent colour": saved(RGB.quantize(8), "PNG", transparency=2),
    "grey with alpha": saved(PIL.Image.fromarray(NOISE).convert("LA"), "PNG"),
    "CMYK": saved(RGB.convert("CMYK"), "JPEG"),
    "16 bits": saved(PIL.Image.fromarray(NOISE[..., 0].astype(np.uint16) * 3), "PNG"),
    "floats": saved(PIL.Image.fromarray(NOISE[..., 0].astype(np.float32)), "TIFF"),
    "animated": saved(RGB, "GIF", save_all=True, append_images=[RGB.rotate(180)]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_or_its_object_gives_the_pixels_of_transformers_loader(name):
    data = FILES[name]
    expected = load_image(base64.b64encode(data).decode())
    assert header_size(io.BytesIO(data)) == expected.size
    for given in (data, to_png(PIL.Image.open(io.BytesIO(data)))):
        assert np.array_equal(decode(Image.of(given)), expected)


def claiming(width, height):
    """A PNG whose pixels would not decode."""
    data = png((4, 4))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (claiming(9000, 9000), f"9000 x 9000, and may have 1 to {MAX_PIXELS:,} pixels"),
        (claiming(60_000, 60_000), f"may have 1 to {MAX_PIXELS:,} pixels"),
        (png((40, 40))[:300], "damaged"),
        (b"<html>Not found</html>", "in no format"),
        (b"", "in no format"),
        (saved(RGB, "EPS"), "PostScript"),
    ],
    ids=["large", "huge", "cut off", "html", "empty", "eps"],
)
def test_a_file_that_is_too_large_or_no_image_is_refused(data, words):
    with pytest.raises(InputError, match=words):
        decode(Image.of(data))

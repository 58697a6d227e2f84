"""Drawn pictures to count in."""

import io
import random
from collections.abc import Iterator
from typing import Any

_ROWS, _MOST, _CELLS, _CELL_PIXELS = 1024, 6, 4, 64
_COLOURS = ("red", "blue", "green", "orange", "purple", "black")


def circles() -> Iterator[dict[str, Any]]:
    """Every row asks the same, so only its picture tells the answer. Each count is as frequent as the others."""
    import PIL.Image
    import PIL.ImageDraw

    draw = random.Random(0).random  # the one method that Python promises never to change
    for row in range(_ROWS):
        count, picture = 1 + row % _MOST, PIL.Image.new("RGB", (_CELLS * _CELL_PIXELS,) * 2, "white")
        for cell in sorted(range(_CELLS**2), key=lambda _: draw())[:count]:
            y, x = ((index + 0.4 + 0.2 * draw()) * _CELL_PIXELS for index in divmod(cell, _CELLS))
            radius, colour = (0.2 + 0.15 * draw()) * _CELL_PIXELS, _COLOURS[int(draw() * len(_COLOURS))]
            PIL.ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        yield {"prompt": "How many circles are there?", "image": file.getvalue(), "answer": [f"{count}", f"{count}."]}

"""The images of a group, small enough to lie in the page."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

from megatron_grpo.chat.image_files import decode
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from megatron_grpo.outputs.logs import Record

_SIDE = 384  # pixels
_MOST = 12  # of a prompt, or of an episode


class Thumbnail(NamedTuple):
    caption: str
    url: str | None = None  # None if the file cannot be read


def prompt_images(row: Record) -> list[Path]:
    """Without `image_places`, all of a row's images are taken to be in its prompt."""
    images = row.get("images", [])
    try:
        return images[: sum(place["runs"][0][0] < len(row["prompt_ids"]) for place in row["image_places"])]
    except (LookupError, TypeError):
        return images


def later_images(rows: list[Record], first: Record) -> list[Path]:
    """An episode's images that are not in the prompt of its group's `first` row."""
    above = prompt_images(first)
    return list(dict.fromkeys(path for row in rows for path in row.get("images", []) if path not in above))


def thumbnails(paths: list[Path]) -> list[Thumbnail]:
    left_out = [Thumbnail(f"and {len(paths) - _MOST} more")] if len(paths) > _MOST else []
    return [*map(_thumbnail, paths[:_MOST]), *left_out]


def _thumbnail(path: Path) -> Thumbnail:
    try:
        picture = decode(Image.of(path.read_bytes() if path.is_file() else b""))
    except (OSError, InputError):
        return Thumbnail(f"{path.name} is missing or damaged")
    caption = f"{picture.width} × {picture.height}"
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return Thumbnail(caption, f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")

"""The images of a rollouts file: a path and a place for each."""

import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt

from megatron_grpo.chat.image_files import decoded_size, format_of, reading
from megatron_grpo.chat.image_processor import Expansion
from megatron_grpo.checkpoint import durable
from megatron_grpo.images import Image, PlacedImage


class ImagePlace(BaseModel):
    """As in `PlacedImage`. The ids alone do not tell it, as the model may sample a placeholder."""

    runs: Annotated[list[tuple[StrictInt, StrictInt]], Field(min_length=1, fail_fast=True)]  # first and stop
    grid: tuple[StrictInt, StrictInt] | None = None


class ImageFolder:
    """Each distinct image is in it once, under its digest. Several processes may add to it."""

    def __init__(self, folder: Path, rollouts_file: Path) -> None:
        self._folder, self._prefix = folder, Path(os.path.relpath(folder, rollouts_file.parent))
        self._names: dict[str, str] = {}  # by digest

    def fields(self, images: Sequence[PlacedImage]) -> dict[str, Any]:
        """Store a row's images, and return what its line says of them."""
        places = [
            {"runs": [[run.start, run.stop] for run in each.runs]} | ({"grid": each.grid} if each.grid else {})
            for each in images
        ]
        return {"images": [self._path(each.image) for each in images], "image_places": places}

    def _path(self, image: Image) -> str:
        if image.digest not in self._names:
            path = self._folder / f"{image.digest}.{format_of(image)}"
            if not path.exists():
                with durable.building(path, durable.partial(self._folder / secrets.token_hex(8))) as draft:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    draft.write_bytes(image.data)
                    durable.sync(draft)
                    draft.replace(path)
                    durable.sync(self._folder)
            self._names[image.digest] = path.name
        return (self._prefix / self._names[image.digest]).as_posix()


def image_reader(rollouts_file: Path) -> Callable[[str], Image]:
    """From a path in that file to its image. It holds those that it has read."""
    return cache(lambda path: read_image(rollouts_file.parent / path))


def read_image(path: Path) -> Image:
    """It is known to decode."""
    with reading(path) as file:
        decoded_size(image := Image.of(file.read()))
    return image


def find_places(is_placeholder: Iterable[bool], expansions: Sequence[Expansion]) -> list[ImagePlace]:
    """For a line that gives none. Raises ValueError unless the runs of placeholders are those of its images."""
    found, at = [], 0
    for is_run, tokens in groupby(is_placeholder):
        at += (length := len(list(tokens)))
        found += [(at - length, at)] * bool(is_run)
    wanted = [length for each in expansions for length in each.runs]
    if len(found) > len(wanted):  # a text spelled some
        found = [(first, stop) for first, stop in found if stop - first in wanted]
    if (lengths := [stop - first for first, stop in found]) != wanted:
        raise ValueError(
            f"its images take runs of {wanted!s:.80} placeholders, but its ids have {lengths!s:.80}; "
            "set data.processor_kwargs as they were when it was recorded, or give image_places"
        )
    runs = iter(found)
    return [ImagePlace(runs=[next(runs) for _ in each.runs], grid=each.grid) for each in expansions]


def check_places(places: Sequence[ImagePlace], is_placeholder: Sequence[bool], expansions: Sequence[Expansion]) -> None:
    """Raises ValueError unless the model's processor would fill them."""
    if len(places) != len(expansions):
        raise ValueError(f"it has {len(expansions)} images, but {len(places)} image_places")
    end = 0
    for number, (place, expansion) in enumerate(zip(places, expansions, strict=True), 1):
        for first, stop in place.runs:
            if not end <= first < stop <= len(is_placeholder) or not all(is_placeholder[first:stop]):
                raise ValueError(
                    f"image_places has the run {[first, stop]}, which overlaps the one before it, or has a token "
                    "that is no placeholder or is trained on"
                )
            end = stop
        given, made = (tuple(stop - first for first, stop in place.runs), place.grid), (expansion.runs, expansion.grid)
        if given != made:
            raise ValueError(
                f"image {number} has the runs and grid {given!s:.80}, but the model's processor gives {made!s:.80}; "
                "set data.processor_kwargs as they were when it was recorded"
            )

"""Rollouts with images, for a model that takes them."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image

from megatron_grpo.chat.album import Album, tag_of
from megatron_grpo.chat.image_files import to_png
from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.chat.tokenizer import load_tokenizer
from megatron_grpo.config import Config
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image, PlacedImage
from megatron_grpo.models import ModelSource
from megatron_grpo.records import Episode, Group, Row, Score

_WIDE, _TALL = (96, 24), (30, 100)  # narrow, so that they make few tiles
_SIZES = (_WIDE, _WIDE, _TALL)
_TEXT_IDS = range(3, 200)


def takes_images(config: Config, sources: Sequence[ModelSource]) -> bool:
    """Whether the policy, and each model beside it, could be given the same rows with images."""
    if config.model.vision == "trained":
        return True
    if not all(source.architecture.vision for source in sources):
        return False
    processors = [ImageProcessor(source.description, config.data.processor_kwargs) for source in sources]
    try:
        return len({tuple(map(each.expansion, _SIZES)) for each in processors}) == 1
    except InputError:  # a run on text needs no processor
        if config.data.processor_kwargs:
            raise
        return False


def image_groups(source: ModelSource, processor_kwargs: Mapping[str, Any]) -> list[Group]:
    """Two groups of equal ids and other images, and one that shares an image, and is shown another between turns."""
    draw = random.Random(0)
    processor, tokenizer = ImageProcessor(source.description, processor_kwargs), load_tokenizer(source.description)

    def ids(count: int) -> list[int]:
        return draw.choices(_TEXT_IDS, k=count)

    def shown(number: int, before: list[int]) -> tuple[list[int], PlacedImage]:
        """The ids so far, with those of an image after them."""
        album, tag = Album(processor, [image := _noise(number)]), tag_of(image)
        own = album.keys(tag, tokenizer.encode(album.expanded(tag), add_special_tokens=False))
        keys = [*before, *own, *question]
        return album.ids(keys), album.placed(keys)[0]

    def row(prompt: list[int], length: int, images: Sequence[PlacedImage]) -> Row:
        completion, mask = np.array(ids(length), np.int32), np.ones(length, np.bool_)
        return Row(np.array(prompt, np.int32), completion, mask, images=tuple(images))

    system, question = ids(4), ids(3)
    (prompt, first), (_, twin) = shown(0, system), shown(1, system)
    opening = row(prompt, 3, [first])
    later, second = shown(2, [*prompt, *opening.completion_ids.tolist(), *ids(1)])
    groups: list[list[tuple[Row, ...]]] = [
        [(row(prompt, 5, [first]),), (row(prompt, 2, [first]),)],
        [(row(prompt, 1, [twin]),), (row(prompt, 6, [twin]),)],
        [(opening, row(later, 4, [first, second])), (row(prompt, 2, [first]),)],
    ]
    return [tuple(Episode(rows, Score(draw.random())) for rows in group) for group in groups]


def _noise(number: int) -> Image:
    width, height = _SIZES[number]
    pixels = np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)
    return Image.of(to_png(PIL.Image.fromarray(pixels)))

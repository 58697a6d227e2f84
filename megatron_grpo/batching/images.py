"""Where the images of a micro-batch's rows lie in its tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from megatron_grpo.images import Image, rope_positions
from megatron_grpo.records import Row


@dataclass(frozen=True)
class PackedImages:
    placeholders: dict[Image, int]  # of each distinct image, over all CP ranks
    feature_numbers: torch.Tensor  # for each of this rank's tokens, counted from 1 through those images; 0 for text
    positions: torch.Tensor  # [this rank's tokens, 3], for a multimodal rope
    runs: tuple[range, ...]  # of placeholders, in the order that spans address


def pack_images(
    sources: Sequence[tuple[Row, slice]], first_key: int, share_of: Callable[[np.ndarray], torch.Tensor]
) -> PackedImages | None:
    """`sources` are the stretches of rows that make up the tree. None begins or ends inside a run of placeholders."""
    fed = [[each for each in row.images if each.runs[0].start < new.stop] for row, new in sources]
    if not any(fed):
        return None
    placeholders = {each.image: each.tokens for images in fed for each in images}
    firsts = dict(zip(placeholders, accumulate(placeholders.values(), initial=1), strict=False))
    numbers, positions, runs, total = [], [], [], first_key
    for (_, new), images in zip(sources, fed, strict=True):
        of_row, shift = np.zeros(new.stop, np.int64), total - new.start
        for each in images:
            places = each.places[each.places < new.stop]  # a held prefix may end between an image's runs
            of_row[places] = firsts[each.image] + np.arange(len(places))
            runs += [
                range(run.start + shift, run.stop + shift) for run in each.runs if new.start <= run.start < new.stop
            ]
        numbers.append(of_row[new])
        positions.append(rope_positions(new.stop, images)[new])
        total += new.stop - new.start
    return PackedImages(placeholders, share_of(np.concatenate(numbers)), share_of(np.concatenate(positions)), (*runs,))

"""The images of one conversation, from their tags in its text to their places among its ids.

Between the two it has *keys*: ids in which each placeholder of an image is a negative number that names the image. Keys
can be joined, cut and compared as ids are, and a placeholder that a text spells, or the model samples, stays an id.
"""

import re
from collections.abc import Callable, Iterable

from megatron_grpo.chat.image_files import decoded_size
from megatron_grpo.chat.image_processor import Expansion, ImageProcessor
from megatron_grpo.images import Image, PlacedImage
from megatron_grpo.records import UnreadImage

_TAG = re.compile("\ufdd2(-\\d{1,20})\ufdd2")


def tag_of(image: Image | UnreadImage) -> str:
    """What `ChatTemplate` leaves in the place of its own mark."""
    return f"\ufdd2{_key(image)}\ufdd2"


def _key(image: Image | UnreadImage) -> int:
    return -1 - int(image.digest[:15], 16)


class Album:
    def __init__(self, processor: ImageProcessor, images: Iterable[Image | UnreadImage] = ()) -> None:
        self._processor = processor
        self._images: dict[int, Image | UnreadImage] = {}
        self.add(images)

    def __contains__(self, image: Image) -> bool:
        return _key(image) in self._images

    def add(self, images: Iterable[Image | UnreadImage]) -> None:
        self._images |= {_key(image): image for image in images}

    def with_marks(self, text: str) -> str:
        """The text as the chat template wrote it."""
        return self._replaced(text, lambda _: self._processor.mark)

    def expanded(self, text: str) -> str:
        """The text as the processor would tokenize it."""
        return self._replaced(text, lambda key: self._expansion(key).text)

    def keys(self, text: str, ids: list[int]) -> list[int]:
        """`ids` are those of the `expanded` text."""
        if not self._images:
            return ids
        placeholder, placeholder_id = self._processor.placeholder, self._processor.placeholder_id
        owners: list[int] = []  # of each placeholder
        for index, piece in enumerate(_TAG.split(text)):
            if index % 2 and int(piece) in self._images:
                owners += [int(piece)] * sum(self._expansion(int(piece)).runs)
            else:
                owners += [placeholder_id] * piece.count(placeholder)
        if len(owners) != ids.count(placeholder_id):
            raise ValueError(f"the model's tokenizer does not keep {placeholder} as one token")
        remaining = iter(owners)
        return [next(remaining) if token == placeholder_id else token for token in ids]

    def ids(self, keys: list[int]) -> list[int]:
        if not self._images:
            return keys
        placeholder_id = self._processor.placeholder_id
        return [placeholder_id if key < 0 else key for key in keys]

    def shortened(self, keys: list[int]) -> list[int]:
        """For people to read: the ids with one placeholder for each run."""
        if not self._images:
            return keys
        return self.ids([key for key, before in zip(keys, [0, *keys], strict=False) if key >= 0 or key != before])

    def placed(self, keys: list[int]) -> tuple[PlacedImage, ...]:
        places = [place for place, key in enumerate(keys) if key < 0] if self._images else []
        placed, used = [], 0
        while used < len(places):
            key = keys[places[used]]
            image, expansion, runs = self._images[key], self._expansion(key), []
            assert isinstance(image, Image), "the prompt has not been through `Codec.with_read_images`"
            for length in expansion.runs:
                runs.append(range(places[used], places[used] + length))
                used += length
            placed.append(PlacedImage(image, tuple(runs), expansion.grid))
        return tuple(placed)

    def _replaced(self, text: str, text_for: Callable[[int], str]) -> str:
        if not self._images:
            return text
        return _TAG.sub(lambda tag: text_for(int(tag[1])) if int(tag[1]) in self._images else tag[0], text)

    def _expansion(self, key: int) -> Expansion:
        if isinstance(image := self._images[key], Image):
            return self._processor.expansion(decoded_size(image))
        return self._processor.expansion_of_equal_length(image.size)

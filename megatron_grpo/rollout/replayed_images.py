"""Check the images of recorded rollouts against the model's processor, and find their places."""

from pathlib import Path

import numpy as np

from megatron_grpo.chat.image_files import Size, decoded_size
from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.chat.template import NO_VISION
from megatron_grpo.errors import InputError
from megatron_grpo.parallel import heartbeat
from megatron_grpo.rollout.files import RolloutLine
from megatron_grpo.rollout.stored_images import check_places, find_places, read_image


class ReplayedImages:
    """Only a model that sees images has a `processor`."""

    def __init__(self, processor: ImageProcessor | None) -> None:
        self._processor = processor
        self._files: dict[Path, tuple[Size, str]] = {}  # each one's size and digest

    def place(self, line: RolloutLine, folder: Path, origin: str) -> list[str]:
        """See that the line has the right `image_places`, and return a digest of each image."""
        try:
            return self._place(line, folder) if line.images or line.image_places else []
        except ValueError as error:
            raise InputError(f"{origin}: {error}") from None

    def _place(self, line: RolloutLine, folder: Path) -> list[str]:
        if not self._processor:
            if line.image_places or (isinstance(line.images, list) and isinstance(line.images[0], str)):
                raise ValueError(f"it has images, but {NO_VISION}")
            return []  # a field of the user's own
        files = [self._describe(folder / path) for path in line.image_paths()]
        expansions = [self._processor.expansion(size) for size, _ in files]
        is_placeholder = np.array(line.prompt_ids + line.completion_ids) == self._processor.placeholder_id
        is_placeholder[len(line.prompt_ids) :] &= np.logical_not(line.loss_mask or True)
        if line.image_places is not None:
            check_places(line.image_places, is_placeholder.tolist(), expansions)
        else:
            line.image_places = find_places(is_placeholder.tolist(), expansions)
        return [digest for _, digest in files]

    def _describe(self, path: Path) -> tuple[Size, str]:
        if path not in self._files:
            self._files[path] = decoded_size(image := read_image(path)), image.digest
            heartbeat.beat()
        return self._files[path]

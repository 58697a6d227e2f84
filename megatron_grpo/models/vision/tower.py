"""Transformers' own vision tower, with the features that it has computed."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from megatron_grpo.models.families import load_config
from megatron_grpo.models.source import ModelSource
from megatron_grpo.models.vision.description import Vision
from megatron_grpo.parallel import heartbeat

_PREPARED_AT_ONCE = 8  # images that threads decode and resize
_RECENT_BYTES = 1 << 28  # of images and features that outlast their rows, for the next evaluation or epoch


class Tower:
    """It loads with the first image, so a run on text pays nothing. The trainer's and the engine's threads share it.

    Each image goes through alone, so its features have the same bits whatever else a step holds.
    """

    def __init__(
        self,
        source: ModelSource,
        processor_kwargs: Mapping[str, Any],
        dtype: torch.dtype,
        device: torch.device,
        read: Callable[[str], torch.Tensor] | None = None,
    ) -> None:
        """`read` gives a stored tensor in place of `source`. One of the right dtype and device is not copied."""
        self.source, self._kwargs, self._dtype, self._device = source, processor_kwargs, dtype, device
        self.processor = ImageProcessor(source.description, processor_kwargs)
        self._read = read or source.read
        self._module: Any = None
        self._features: WeakKeyDictionary[Image, torch.Tensor] = WeakKeyDictionary()
        self._recent: deque[tuple[Image, int]] = deque()  # each with its bytes
        self._recent_bytes = 0
        self._lock = threading.RLock()
        self.passes = 0  # of an image through it

    def reading(self, trained: Mapping[str, torch.Tensor]) -> "Tower":
        """Another tower, on these tensors in place of the stored ones of their names."""

        def read(name: str) -> torch.Tensor:
            return trained[name] if name in trained else self.source.read(name)

        return Tower(self.source, self._kwargs, self._dtype, self._device, read)

    def features(self, images: Sequence[Image]) -> list[torch.Tensor]:
        """[placeholders, depth, hidden] for each image, on the host. They are kept for as long as the image is."""
        missing = [image for image in dict.fromkeys(images) if image not in self._features]
        for image, inputs in self._prepared(missing):
            with self._lock, torch.no_grad():
                if image not in self._features:
                    self._features[image] = features = self._encode(inputs).cpu()
                    self._hold(image, len(image.data) + features.nbytes)
        return [self._features[image] for image in images]

    def differentiable_features(self, images: Sequence[Image]) -> Iterator[torch.Tensor]:
        """Compute them again, one at a time and on the device, so that only one image's activations are held."""
        return (self._encode(inputs) for _, inputs in self._prepared(images))

    def remember(self, features: Mapping[Image, torch.Tensor]) -> None:
        """Take what the same weights have computed on another rank."""
        self._features.update(features)

    def forget(self) -> None:
        """Call it when the weights have changed."""
        self._features.clear()
        self._recent, self._recent_bytes = deque(), 0

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """Return them under their stored names."""
        names = stored_names(self.source)
        return {names[name]: parameter for name, parameter in self._loaded().named_parameters()}

    def _hold(self, image: Image, size: int) -> None:
        self._recent.append((image, size))
        self._recent_bytes += size
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= self._recent.popleft()[1]

    def _prepared(self, images: Sequence[Image]) -> Iterator[tuple[Image, dict[str, torch.Tensor]]]:
        if images:
            _vision_of(self.source)
        with ThreadPoolExecutor(_PREPARED_AT_ONCE, "images") as threads:
            for start in range(0, len(images), _PREPARED_AT_ONCE):
                some = images[start : start + _PREPARED_AT_ONCE]
                yield from zip(some, threads.map(self.processor.tower_inputs, some), strict=True)

    def _encode(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        heartbeat.beat()
        self.passes += 1
        inputs = {
            name: x.to(self._device, self._dtype if x.is_floating_point() else None) for name, x in inputs.items()
        }
        output = self._loaded().get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([_as_rows(level) for level in levels], 1)

    def _loaded(self) -> Any:
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._module is None:
                self._module = self._load()
            return self._module

    def _load(self) -> Any:
        # While transformers builds it, that dtype is torch's default in every thread, also in one that is training.
        module = empty_tower(self.source.folder, _vision_of(self.source), torch.float32)
        names, stored = stored_names(self.source), module.state_dict()
        _require_tensors(self.source, stored)
        for part in module.modules():  # buffers that follow from the config, such as rope's frequencies
            if list(part.buffers(recurse=False)):
                part.to_empty(device=self._device, recurse=False)
        module.initialize_weights()
        tensors = {name: self._read(names[name]).to(self._device, self._dtype) for name in stored}
        module.load_state_dict(tensors, assign=True)
        torch.backends.cudnn.allow_tf32 = False  # or the patches of a float32 run would be embedded with 10 bits
        return module.eval().requires_grad_(False)


def with_trained_tower(source: ModelSource) -> ModelSource:
    """The same model, whose trained tensors include the tower's."""
    vision = _vision_of(source, "model.vision is trained")
    module = empty_tower(source.folder, vision, torch.float32)
    names = {}
    if source.has_weights:
        _require_tensors(source, module.state_dict())
        names = stored_names(source)
    shapes = {names.get(name, name): tuple(each.shape) for name, each in module.named_parameters()}
    return replace(source, architecture=source.architecture.with_trained_tower(shapes))


def with_served_tower(source: ModelSource) -> ModelSource:
    """The same model, whose weight stream has all of the tower. A server drops even frozen weights when it sleeps."""
    vision = _vision_of(source, "vllm.images is set")
    served = tuple((name, each.shape) for name, each in source.weights.carried.items() if vision.holds(name))
    return replace(source, architecture=replace(source.architecture, vision=replace(vision, served=served)))


def empty_tower(folder: Path, vision: Vision, dtype: torch.dtype) -> Any:
    """Transformers' model with only the tower's parts, and no memory."""
    from transformers import AutoModel

    config = load_config(folder)
    config.text_config.num_hidden_layers = config.text_config.hidden_size_per_layer_input = 0  # Gemma 4 has the second
    with torch.device("meta"):
        module = AutoModel.from_config(config, dtype=dtype)
    for name in {name for name, _ in module.named_children()} - set(vision.parts):
        delattr(module, name)
    return module


def _vision_of(source: ModelSource, reason: str = "a row has an image") -> Vision:
    if not source.architecture.vision:
        raise InputError(f"{reason}, but the model in {source.folder} has no vision tower")
    return source.architecture.vision


def stored_names(source: ModelSource) -> dict[str, str]:
    """By transformers' names of today. Folders may have a `model.` more, and SigLIP's a `vision_model.`."""
    names = filter(_vision_of(source).holds, source.weights.tensors | source.weights.carried)
    return {name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower."): name for name in names}


def _require_tensors(source: ModelSource, needed: Mapping[str, torch.Tensor]) -> None:
    names, stored = stored_names(source), source.weights.tensors | source.weights.carried
    if missing := [name for name in needed if name not in names]:
        raise InputError(f"{source.folder}: the vision tower lacks {missing[0]} ({len(missing)} missing in all)")
    for name, tensor in needed.items():
        stored[names[name]].require_shape(tuple(tensor.shape))


def _as_rows(features: torch.Tensor | Iterable[torch.Tensor]) -> torch.Tensor:
    """Families give one tensor, or one for each tile."""
    parts = [features] if isinstance(features, torch.Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])

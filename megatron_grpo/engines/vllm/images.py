"""Images in requests to vLLM: the trainer's own pixels, at the trainer's own places.

Given a file, a server would resize it with other code, and take any placeholder id for an image, even a sampled one.
"""

import asyncio
import base64
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import msgpack
import torch

from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.images import Image, PlacedImage
from megatron_grpo.records import Request

_RAW_BYTES = 3  # vLLM's msgpack extension for a tensor's memory
Features = dict[str, Any]  # the route's field of that name


class ImageSender:
    """Pixels are large, and a group's requests share them. So they go to a server once, and then only their names.

    It is used only on the engine's loop.
    """

    def __init__(self, processor: ImageProcessor, dtype: torch.dtype, run: str) -> None:
        self._processor, self._dtype, self._run = processor, dtype, run
        self._sent: dict[Server, WeakKeyDictionary[Image, asyncio.Event]] = defaultdict(WeakKeyDictionary)

    async def by_name(self, server: Server, request: Request, send: Callable[[Features], Awaitable[Any]]) -> Features:
        """Return the request's images without their pixels, once those that are new have gone out through `send`."""
        sent, done = self._sent[server], asyncio.Event()
        new = {each.image for each in request.images if each.image not in sent}
        sent.update(dict.fromkeys(new, done))
        earlier = [sent[each.image] for each in request.images if each.image not in new]
        try:
            for event in earlier:
                await event.wait()
            if new:
                await send(await self.with_pixels(request, new))
        finally:
            done.set()
        return self._features(request, ())

    async def with_pixels(self, request: Request, images: Collection[Image] | None = None) -> Features:
        """Return them with the pixels of `images`, or of all: a server's cache may have dropped them."""
        images = {each.image for each in request.images} if images is None else images
        return await asyncio.to_thread(self._features, request, images)

    def forget(self) -> None:
        """A server empties its cache when it sleeps or starts again."""
        self._sent.clear()

    def _features(self, request: Request, with_pixels: Collection[Image]) -> Features:
        """Each run of placeholders is an item, as the route cannot mark the text between an image's tiles."""
        names: list[str] = []
        items: list[str | None] = []
        for each in request.images:
            names += [f"{self._run}-{each.image.digest}-{tile}" for tile in range(len(each.runs))]
            items += self._items(each) if each.image in with_pixels else [None] * len(each.runs)
        places = [{"offset": run.start, "length": len(run)} for each in request.images for run in each.runs]
        return {"mm_hashes": {"image": names}, "mm_placeholders": {"image": places}, "kwargs_data": {"image": items}}

    def _items(self, placed: PlacedImage) -> list[str]:
        inputs = self._processor.tower_inputs(placed.image)
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        return [base64.b64encode(msgpack.packb(item)).decode() for item in _as_vllm_has_them(inputs)]


def _as_vllm_has_them(inputs: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
    """From transformers' inputs for one image to vLLM's `MultiModalKwargsItem` for each of its tiles."""
    pixels = inputs["pixel_values"]
    if "image_grid_thw" in inputs:  # Qwen
        return [{"pixel_values": _joined(pixels), "image_grid_thw": _stacked(inputs["image_grid_thw"][0], on_cpu=True)}]
    if "image_position_ids" in inputs:  # Gemma 4
        return [{"pixel_values": _stacked(pixels[0]), "pixel_position_ids": _stacked(inputs["image_position_ids"][0])}]
    tiles = {name: each[0] if pixels.ndim == 5 else each for name, each in inputs.items()}
    return [
        {name: _joined(each[tile : tile + 1]) for name, each in tiles.items()}
        | {"num_patches": _stacked(torch.tensor(1), on_cpu=True)}
        for tile in range(len(tiles["pixel_values"]))
    ]


def _joined(tensor: torch.Tensor) -> dict[str, Any]:
    """A field whose items a server joins along their first dimension."""
    return {"data": _packed(tensor), "field": ["flat", {"slices": [[0, len(tensor), None]]}]}


def _stacked(tensor: torch.Tensor, on_cpu: bool = False) -> dict[str, Any]:
    return {"data": _packed(tensor), "field": ["batched", {"keep_on_cpu": on_cpu}]}


def _packed(tensor: torch.Tensor) -> list[Any]:
    memory = tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), msgpack.ExtType(_RAW_BYTES, memory)]

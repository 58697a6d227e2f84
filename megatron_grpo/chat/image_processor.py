"""The model's own processor: what its tower is fed for an image, and the text that stands for the image."""

import difflib
import importlib
import inspect
import itertools
import json
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron_grpo.chat.image_files import Size, decode, decoded_size
from megatron_grpo.chat.tokenizer import load_tokenizer
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image

if TYPE_CHECKING:
    import torch

_OF_TEXT = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}
_QWEN_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_SHAPES_ONLY = {"do_rescale": False, "do_normalize": False, "resample": 0}


class Expansion(NamedTuple):
    """What takes the place of the template's mark for one image."""

    text: str
    runs: tuple[int, ...]  # how many placeholders each tile has
    grid: tuple[int, int] | None  # as `PlacedImage.grid`
    tokens: int  # of `text`


class ImageProcessor:
    """It loads nothing until it is first used. Any thread may use it."""

    def __init__(self, folder: Path, kwargs: Mapping[str, Any]) -> None:
        self._folder, self._given = Path(folder), dict(kwargs)
        self._kwargs: dict[str, Any] = {}  # of each call
        self._lock = threading.Lock()
        self._processor: Any = None
        self._by_count: dict[tuple[Any, ...], Expansion] = {}
        self.expansion = lru_cache(maxsize=4096)(self._expansion)
        self.expansion_of_equal_length = lru_cache(maxsize=1 << 17)(self._expansion_of_equal_length)

    @property
    def chat_template(self) -> str | None:
        """Some models have one for the processor that is not their tokenizer's."""
        template = self._loaded().chat_template
        return template.get("default") if isinstance(template, dict) else template

    @property
    def mark(self) -> str:
        """What the chat template writes for an image."""
        return str(self._loaded().image_token)

    @property
    def placeholder(self) -> str:
        processor = self._loaded()
        return str(getattr(processor.tokenizer, "image_token", processor.image_token))

    @property
    def placeholder_id(self) -> int:
        if (found := self._loaded().tokenizer.convert_tokens_to_ids(self.placeholder)) is None:
            raise InputError(f"{self._folder}: the tokenizer lacks the placeholder of images, {self.placeholder}")
        return int(found)

    def check(self) -> None:
        """Refuse missing files, and settings that it cannot follow."""
        self.expansion((224, 224))

    def prepare(self, image: Image) -> None:
        """Refuse an image that is damaged or of an odd shape. This is slow, and makes placing the image quick."""
        self.expansion(decoded_size(image))

    def tower_inputs(self, image: Image) -> "dict[str, torch.Tensor]":
        """The processor's tensors for a batch of this one image."""
        outputs = self._process(decode(image), return_tensors="pt")
        return {name: tensor for name, tensor in outputs.items() if name not in _OF_TEXT}

    def _expansion(self, size: Size) -> Expansion:
        import PIL.Image

        blank = PIL.Image.new("RGB", size)  # no processor looks at the pixels to lay an image out
        outputs = self._process(blank, **_SHAPES_ONLY, return_text_replacement_offsets=True)
        processor = self._loaded()
        ids, placeholder = outputs["input_ids"][0], self.placeholder_id
        runs = tuple(len(list(run)) for token, run in itertools.groupby(ids) if token == placeholder)
        grid = None
        if "image_grid_thw" in outputs:
            _, rows, columns = (
                int(side) // processor.image_processor.merge_size for side in outputs["image_grid_thw"][0]
            )
            grid = rows, columns
        return Expansion(outputs["text_replacement_offsets"][0][0]["replacement"], runs, grid, len(ids))

    def _expansion_of_equal_length(self, size: Size) -> Expansion:
        """To measure a data set, in which each image may have a size of its own, without processing them all."""
        processor, (width, height) = self._loaded(), size
        if self._kwargs.get("do_pan_and_scan"):  # Gemma's count leaves the crops out
            return self.expansion(size)
        try:
            (count,) = processor._get_num_multimodal_tokens([(height, width)], **self._kwargs).num_image_tokens
        except ValueError:
            return self.expansion(size)  # which says what is wrong
        if (key := (count, width > height)) not in self._by_count:
            is_bare = "image_grid_thw" in processor.image_processor.model_input_names  # Qwen's, with many counts
            self._by_count[key] = (
                Expansion(self.placeholder * count, (count,), None, count) if is_bare else self.expansion(size)
            )
        return self._by_count[key]

    def _process(self, picture: Any, **options: Any) -> Any:
        processor = self._loaded()
        try:
            options = {**self._kwargs, **options, "add_special_tokens": False}
            return processor(images=[picture], text=[processor.image_token], **options)
        except Exception as error:  # a wrong setting fails anywhere inside it
            settings = " with these data.processor_kwargs" if self._given else ""
            raise InputError(
                f"the model's processor refuses an image of {picture.width} x {picture.height}{settings}: {error}"
            ) from error

    def _loaded(self) -> Any:
        with self._lock:
            if self._processor is None:
                processor = _load(self._folder)
                self._kwargs = _configure(processor.image_processor, self._given)
                self._processor = processor
        return self._processor


def _load(folder: Path) -> Any:
    """The family's processor without its parts for video and audio, which need torchvision."""
    import transformers

    try:
        model_type = json.loads((folder / "config.json").read_bytes())["model_type"]
        # SmolVLM's own class differs from this only for video, and needs num2words for that.
        family = transformers.CONFIG_MAPPING["idefics3" if model_type == "smolvlm" else model_type]
        whole = transformers.PROCESSOR_MAPPING[family]
        partial = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
        stored, _ = whole.get_processor_dict(folder)
        settings = {name: value for name, value in stored.items() if name in inspect.signature(whole).parameters}
        parts = dict.fromkeys(whole.get_attributes()) | {
            "image_processor": _pillow_class(model_type).from_pretrained(folder),
            "tokenizer": load_tokenizer(folder),  # not the codec's, as a processor may add tokens to it
        }
        return partial(**settings | parts)
    except ImportError as error:  # 5.17's for Gemma 4 imports torchvision
        raise InputError(
            f"{folder}: its image processor needs a newer transformers, or torchvision: {error}"
        ) from error
    except Exception as error:
        raise InputError(
            f"{folder}: cannot load the image processor, from preprocessor_config.json or processor_config.json: "
            f"{error!s:.500}"
        ) from error


def _pillow_class(model_type: str) -> Any:
    """From its module, as transformers 5.17 takes some of these, and `AutoImageProcessor`, to need torchvision."""
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    module = "qwen2_vl" if model_type.startswith("qwen") else model_type
    name = IMAGE_PROCESSOR_MAPPING_NAMES[module]["pil"]
    return getattr(importlib.import_module(f"transformers.models.{module}.image_processing_pil_{module}"), name)


def _configure(image_processor: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that each call must be given."""
    known = sorted(image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors", "return_row_col_info"})
    for name in sorted(kwargs.keys() - set(known)):
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known)}"
        raise InputError(f"data.processor_kwargs.{name} is not a setting of this model's image processor; {hint}")
    if "max_pixels" not in known:
        return kwargs
    # Given Qwen's bounds in a call, some versions ignore one that comes alone, and others leave them out of counts.
    bounds = {edge: kwargs[name] for name, edge in _QWEN_BOUNDS.items() if kwargs.get(name) is not None}
    try:
        image_processor.size = replace(image_processor.size, **(kwargs.get("size") or {}) | bounds)
    except TypeError:
        raise InputError("data.processor_kwargs.size takes shortest_edge and longest_edge, in pixels of area") from None
    return {name: value for name, value in kwargs.items() if name not in ("size", *_QWEN_BOUNDS)}

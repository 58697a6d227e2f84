"""Tiny random vision-language models, saved as the hub has them, and pictures for them."""

import copy
import importlib
import io
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.image_utils import load_image

from tests.support.tiny import FAMILY_SIZES, SIZES, tiny_tokenizer

FIRST_ADDED = 259  # the id after the tiny tokenizer's own
PICTURE_SIZES = ((16, 16), (40, 24), (17, 30), (64, 32), (24, 48))  # width and height. Each takes 4 to 24 placeholders


class Family(NamedTuple):
    text: dict
    tower: dict
    fields: dict  # of the outer config
    tokens: dict  # the added ones, in the order of their ids, each with the config's field for its id, if it has one
    image_text: str  # what its template writes for an image
    image_processor: dict
    processor: dict
    named_tokens: dict = {}  # noqa: RUF012


def png(size, seed=0) -> bytes:
    """Noise of this width and height."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.15}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": SIZES["hidden_size"]}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _smol(name):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return Family(
        text={"model_type": "llama"},
        tower=_SIGLIP | {"image_size": 16},
        fields={"scale_factor": 2, "pad_token_id": 0},
        tokens={"<image>": "image_token_id"}
        | dict.fromkeys(["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]),
        image_text="<image>",
        image_processor={
            "image_processor_type": f"{name}ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
            "do_image_splitting": True,
            **_HALVES,
        },
        processor={"processor_class": f"{name}Processor", "image_seq_len": 4},
    )


def _qwen(name, text, tower, sections, **rope):
    rope = text.get("rope_parameters", {"rope_type": "default", "rope_theta": 100.0}) | rope
    return Family(
        text=text | {"rope_parameters": rope | {"mrope_section": sections}},
        tower=tower,
        fields={},
        tokens={
            "<|image_pad|>": "image_token_id",
            "<|vision_start|>": "vision_start_token_id",
            "<|vision_end|>": "vision_end_token_id",
            "<|video_pad|>": "video_token_id",
        },
        image_text="<|vision_start|><|image_pad|><|vision_end|>",
        image_processor={
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 4 * 64, "longest_edge": 24 * 64},
            "patch_size": 4,
            "merge_size": 2,
            "temporal_patch_size": 2,
            **_HALVES,
        },
        processor={"processor_class": f"{name}Processor"},
    )


FAMILIES = {
    "idefics3": _smol("Idefics3"),
    "smolvlm": _smol("SmolVLM"),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", {}, _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}, [2, 1, 1]),
    "qwen3_vl": _qwen("Qwen3VL", FAMILY_SIZES["qwen3"], _DEEPSTACK, [4, 2, 2], mrope_interleaved=True),
    "qwen3_5": _qwen("Qwen3VL", FAMILY_SIZES["qwen3_5_text"], _QWEN3_TOWER, [2, 1, 1], mrope_interleaved=True),
    "qwen3_5_moe": _qwen("Qwen3VL", FAMILY_SIZES["qwen3_5_moe_text"], _QWEN3_TOWER, [2, 1, 1], mrope_interleaved=True),
    "gemma3": Family(
        text=FAMILY_SIZES["gemma3_text"],
        tower=_SIGLIP | {"image_size": 24, "vision_use_head": False},
        fields={"mm_tokens_per_image": 9},  # more than the window of 5
        tokens={
            "<image_soft_token>": "image_token_index",
            "<start_of_image>": "boi_token_index",
            "<end_of_image>": "eoi_token_index",
        },
        image_text="<start_of_image>",
        image_processor={
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 24, "width": 24},
            **_HALVES,
        },
        processor={"processor_class": "Gemma3Processor", "image_seq_length": 9},
        named_tokens={
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
    ),
    "gemma4": Family(
        text=FAMILY_SIZES["gemma4_text"] | {"use_bidirectional_attention": "vision", "pad_token_id": 1},
        tower=_SIGLIP
        | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 32}
        | {"use_clipped_linears": True, "standardize": True},
        fields={},
        tokens={"<|image|>": "image_token_id", "<|image>": "boi_token_id", "<image|>": "eoi_token_id"}
        | dict.fromkeys(["<|audio|>", "<|audio>", "<audio|>", "<|video|>"]),
        image_text="<|image|>",
        image_processor={
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,  # the fewest that it takes
        },
        processor={"processor_class": "Gemma4Processor"},
        named_tokens={
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
    ),
}


def vision_template(image_text):
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image_text + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )


def save_tiny_vision_model(folder, family, seed=0, **text_overrides) -> Path:
    """Its placeholder's id is `FIRST_ADDED`. Its vocabulary has 2 or more ids beyond the tokenizer, and is odd."""
    folder, described = Path(folder), FAMILIES[family]
    vocabulary = {"vocab_size": (FIRST_ADDED + len(described.tokens) + 2) | 1}
    text = copy.deepcopy(SIZES | vocabulary | described.text | text_overrides)
    text |= {key: list(value) for key, value in text.items() if isinstance(value, tuple)}  # the cache takes no lists
    ids = {field: index for index, field in enumerate(described.tokens.values(), FIRST_ADDED) if field}
    tying = {key: value for key, value in text.items() if key == "tie_word_embeddings"}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=dict(described.tower), **described.fields, **ids, **tying
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # a state that decayed as fast as a new model's would hide a wrong one
                tensor.fill_(-4)
            # Norms of 1 and biases of 0 would hide a mix-up, and Gemma's projection starts at 0.
            if tensor.ndim == 1 or name.endswith(("bias", "mm_input_projection_weight")):
                tensor += 0.2 * torch.randn_like(tensor)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    save_tiny_processor(folder, family)
    return folder


def real_processor(folder, **image_settings):
    """transformers' own class for the family, with nothing of the package. Its video part would need torchvision."""
    stored = json.loads((Path(folder) / "processor_config.json").read_text())
    kind = getattr(transformers, stored.pop("processor_class"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    name = json.loads((Path(folder) / "preprocessor_config.json").read_text())["image_processor_type"]
    module = name.removesuffix("ImageProcessor").lower().replace("2vl", "2_vl")
    pillow = importlib.import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    parts = dict.fromkeys(kind.get_attributes(), SimpleNamespace(num_frames=1, fps=1)) | {
        "image_processor": getattr(pillow, f"{name}Pil").from_pretrained(folder, **image_settings),
        "tokenizer": tokenizer,
    }
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch.object(sys.modules[kind.__module__], "num2words", str, create=True),
    ):
        return kind(**parts, **stored, chat_template=kind.get_processor_dict(folder)[0]["chat_template"])


def real_inputs(processor, messages, opens_reply=True, **settings):
    """What it makes of messages whose image parts hold a file's bytes."""
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    images = [load_image(PIL.Image.open(io.BytesIO(part["image"]))) for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=opens_reply)
    return processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt", **settings)


def user(*pieces):
    """A message of texts and image files."""
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in pieces
    ]
    return {"role": "user", "content": parts}


def save_tiny_processor(folder, family):
    described = FAMILIES[family]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(described.tokens), special_tokens=True)
    tokenizer.chat_template = vision_template(described.image_text)
    tokenizer.save_pretrained(folder)
    stored = json.loads((folder / "tokenizer_config.json").read_text())
    named = {"extra_special_tokens": described.named_tokens, **described.named_tokens} if described.named_tokens else {}
    for name, content in {
        "tokenizer_config.json": stored | named,
        "preprocessor_config.json": described.image_processor,
        "processor_config.json": described.processor,
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2))

"""Rows with images, as the trainer takes them and as plain transformers does."""

import functools
import io
import random
import re
from dataclasses import replace
from pathlib import Path

import PIL.Image
import torch
import transformers

from megatron_grpo.chat.image_processor import ImageProcessor, _pillow_class
from megatron_grpo.chat.tokenizer import load_tokenizer
from megatron_grpo.images import Image, PlacedImage
from tests.support.layouts import as_groups
from tests.support.tiny_vision import FIRST_ADDED, PICTURE_SIZES, png

# The first two have one size, and so the same ids.
PICTURES = [png(size, seed) for seed, size in enumerate([PICTURE_SIZES[1], *PICTURE_SIZES[1:], PICTURE_SIZES[0]])]
TOWER = re.compile(r"model\.(visual|vision_\w+|connector|multi_modal_projector|embed_vision)\.")


@functools.cache
def _expanded(folder, picture):
    expansion = ImageProcessor(folder, {}).expansion(PIL.Image.open(io.BytesIO(picture)).size)
    text = f"<|vision_start|>{expansion.text}<|vision_end|>" if expansion.grid else expansion.text
    return load_tokenizer(Path(folder)).encode(text, add_special_tokens=False), expansion


def lay_out(folder, pieces):
    """The ids and the placed images of a list of ids and pictures."""
    ids, images = [], []
    for piece in pieces:
        if isinstance(piece, int):
            ids.append(piece)
            continue
        own, expansion = _expanded(folder, piece)
        places = (len(ids) + index for index, token in enumerate(own) if token == FIRST_ADDED)
        runs = [[next(places) for _ in range(length)] for length in expansion.runs]
        images.append(PlacedImage(Image.of(piece), tuple(range(run[0], run[-1] + 1) for run in runs), expansion.grid))
        ids += own
    return ids, tuple(images)


def image_records(folder, step=1):
    """Equal ids with other images, an image in several groups and twice in a row, images between an agent's turns and
    after its last, forks after each, a sampled placeholder, and a group of text alone."""
    draw = random.Random(step)

    def ids(count):
        return [draw.randrange(3, FIRST_ADDED) for _ in range(count)]

    a, twin, b, c, d, e = PICTURES
    system, question, reply = ids(4), ids(3), [*ids(2), FIRST_ADDED, *ids(1)]
    groups = [
        [([*system, a, *question], [ids(length)]) for length in (1, 7, 3)],
        [([*system, twin, *question], [ids(length)]) for length in (4, 2)],
        [([b, c, *system, b, *question], [ids(length)]) for length in (5, 1)],
        [(system, [ids(length)]) for length in (3, 6)],
        [
            ([*system, a, *question], [reply, [d, *question], ids(3)]),
            ([*system, a, *question], [reply, [e, *question], ids(2), [c]]),
            ([*system, a, *question, *reply, d, *question], [ids(4)]),
        ],
    ]
    records = []
    for group, episodes in enumerate(groups):
        for prompt, turns in episodes:
            row, images = lay_out(folder, [*prompt, *(piece for turn in turns for piece in turn)])
            mask = [number % 2 == 0 for number, turn in enumerate(turns) for _ in lay_out(folder, turn)[0]]
            record = {"step": step, "group": group, "reward": draw.random(), "loss_mask": list(map(int, mask))}
            records.append(
                record | {"prompt_ids": row[: -len(mask)], "completion_ids": row[-len(mask) :], "placed": images}
            )
    return records


def image_groups(records):
    placed = (record["placed"] for record in records)
    groups = as_groups([{key: value for key, value in each.items() if key != "placed"} for each in records])
    return [
        tuple(replace(each, rows=(replace(each.rows[0], images=next(placed)),)) for each in group) for group in groups
    ]


def load_with_tower(folder, trained=False):
    """Transformers' model in float64. It takes the last id for the placeholder, so the usual one is a plain token."""
    transformers.logging.disable_progress_bar()
    options = {"dtype": torch.float64, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options).eval()
    model.config.image_token_id = model.config.text_config.vocab_size - 1
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained or not TOWER.match(name))
    return model


def transformers_inputs(folder, ids, images):
    """What `load_with_tower`'s model is called with. Its own processor takes all the row's pictures at once."""
    ids, config = torch.tensor([ids]), transformers.AutoConfig.from_pretrained(folder)
    types = torch.zeros_like(ids)
    for placed in images:
        types[0, placed.places] = 1
    inputs = {"input_ids": ids.masked_fill(types == 1, config.text_config.vocab_size - 1)}
    if not images:
        return inputs
    processor = _pillow_class(config.model_type).from_pretrained(folder)
    pixels = processor([[PIL.Image.open(io.BytesIO(each.image.data)) for each in images]], return_tensors="pt")
    inputs |= {name: x.double() if x.is_floating_point() else x for name, x in pixels.items() if "num_" not in name}
    if config.model_type in ("idefics3", "smolvlm"):
        return inputs
    return inputs | {"token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids": types}


def for_oracle(folder, records):
    return [
        each | {"inputs": transformers_inputs(folder, each["prompt_ids"] + each["completion_ids"], each["placed"])}
        for each in records
    ]


def without_prefixes(tensors):
    """By names that transformers' modules and the stored tensors have in common."""
    return {re.sub(r"\b(language_|text_|vision_)?model\.", "", name): tensor for name, tensor in tensors.items()}

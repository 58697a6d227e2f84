"""Prompts with images get the ids, the places and the pixels that transformers' own processors give."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.image_parts import IMAGES, read_parts
from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.errors import InputError
from megatron_grpo.records import Prompt
from tests.support.agents.stage import TRL_TEMPLATES
from tests.support.tiny_vision import FAMILIES, FIRST_ADDED, PICTURE_SIZES, png, real_inputs, real_processor, user

A, B, C, D = (png(size, seed) for seed, size in enumerate(PICTURE_SIZES[1:]))
CHAT = [user(A, "Compare\n", B, C, "."), user("Alike.") | {"role": "assistant"}, user("And", D, A)]


def placed(folder, messages, **settings):
    codec = Codec(Path(folder), DataConfig(**settings), sees_images=True)
    read = [each | read_parts(each["content"]) for each in messages]
    images = tuple(image for each in read for image in each.pop(IMAGES, ()))
    return codec, *codec.encode_with_images(Prompt(read, {}, "a:1", images=images))


def assert_as_real(folder, processor, settings=None, **call):
    codec, ids, images = placed(folder, CHAT, processor_kwargs=settings or call)
    real = real_inputs(processor, CHAT, **call)
    assert ids == real["input_ids"][0].tolist()
    assert [each.image.data for each in images] == [A, B, C, D, A]
    is_placeholder = real["input_ids"][0] == codec.image_processor.placeholder_id
    assert [place for each in images for place in each.places] == is_placeholder.nonzero()[:, 0].tolist()
    if "image_grid_thw" in real:
        assert [each.grid for each in images] == [(h // 2, w // 2) for _, h, w in real["image_grid_thw"].tolist()]
    else:
        assert {each.grid for each in images} == {None}
    fed = [codec.image_processor.tower_inputs(each.image)["pixel_values"].flatten() for each in images]
    assert torch.equal(torch.cat(fed), real["pixel_values"].flatten())
    return images


def assert_measured_exactly(processor, longest, count):
    draw = random.Random(0)
    for size in [(draw.randint(2, longest), draw.randint(2, longest)) for _ in range(count)]:
        quick, real = processor.expansion_of_equal_length(size), processor.expansion(size)
        assert (quick.tokens, sum(quick.runs)) == (real.tokens, sum(real.runs)), size


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_is_as_the_real_processor_has_it(tiny_vision_model, family):
    folder = tiny_vision_model(family)
    assert_as_real(folder, real_processor(folder))
    assert_measured_exactly(ImageProcessor(folder, {}), 90, 30)


@pytest.mark.parametrize(
    ("family", "template"),
    [("smolvlm", "smolvlm"), ("idefics3", "idefics3"), ("qwen2_5_vl", "qwen2_5_vl"), ("gemma3", "gemma3")],
)
def test_the_families_own_templates(tiny_vision_model, tmp_path, family, template):
    folder = shutil.copytree(tiny_vision_model(family), tmp_path / "model")
    shutil.copy(TRL_TEMPLATES / f"{template}.jinja", folder / "chat_template.jinja")
    assert_as_real(folder, real_processor(folder))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 1024}}])
def test_smolvlm_from_the_hub(settings):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"])
    assert_as_real(folder, real_processor(folder), **settings)
    assert_measured_exactly(ImageProcessor(folder, settings), 3000, 15)


def test_processor_kwargs_take_effect(tiny_vision_model):
    qwen, smol, gemma = map(tiny_vision_model, ("qwen2_5_vl", "idefics3", "gemma3"))
    for bound, fits in [({"max_pixels": 400}, range(1, 7)), ({"min_pixels": 1400}, range(18, 40))]:
        assert all(each.tokens in fits for each in assert_as_real(qwen, real_processor(qwen, **bound), bound))
        assert_measured_exactly(ImageProcessor(qwen, bound), 90, 10)
    assert {len(each.runs) for each in assert_as_real(smol, real_processor(smol), do_image_splitting=False)} == {1}
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    assert min(len(each.runs) for each in assert_as_real(gemma, real_processor(gemma), **crops)) > 1
    assert_measured_exactly(ImageProcessor(gemma, crops), 90, 10)


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("qwen3_vl", {"max_pixel": 400}, r"processor_kwargs.max_pixel is not .* did you mean max_pixels\?"),
        ("idefics3", {"max_pixels": 400}, "max_pixels is not .* it takes .*do_image_splitting"),
        ("idefics3", {"do_image_splitting": "no"}, "with these data.processor_kwargs"),
        ("qwen3_vl", {"size": 448}, "size takes shortest_edge"),
        ("qwen3_vl", {"max_pixels": "many"}, "with these data.processor_kwargs"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tiny_vision_model, family, settings, words):
    with pytest.raises(InputError, match=words):
        ImageProcessor(tiny_vision_model(family), settings).check()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_mark_or_a_placeholder_that_a_text_spells_is_no_images_place(tiny_vision_model, family):
    folder = tiny_vision_model(family)
    codec, plain, (expected,) = placed(folder, [user(A)])
    spelled = FAMILIES[family].image_text + codec.image_processor.placeholder
    _, ids, (image,) = placed(folder, [user(spelled, A, spelled)])
    extra = codec.tokenizer.encode(spelled, add_special_tokens=False)
    assert FIRST_ADDED in extra
    assert len(ids) == len(plain) + 2 * len(extra)
    assert image.places.tolist() == (expected.places + len(extra)).tolist()


def test_the_processors_template_is_used_for_images_and_one_that_drops_them_is_refused(tiny_vision_model, tmp_path):
    folder = shutil.copytree(tiny_vision_model("qwen2_5_vl"), tmp_path / "model")
    _, expected, _ = placed(folder, CHAT)
    template = (file := folder / "chat_template.jinja").read_text()
    file.write_text(template.replace("'image'", "'other'"))
    with pytest.raises(InputError, match=r"a:1: the chat template writes .* 0 time\(s\) for 5 image"):
        placed(folder, CHAT)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert placed(folder, CHAT)[1] == expected


def test_a_template_that_takes_only_parts_still_shows_texts(tiny_vision_model, tmp_path):
    folder = shutil.copytree(tiny_vision_model("smolvlm"), tmp_path / "model")
    expected = [placed(folder, messages)[1] for messages in (CHAT, [user("Text.")])]
    (file := folder / "chat_template.jinja").write_text(file.read_text().replace("m.content is string", "false"))
    assert [placed(folder, messages)[1] for messages in (CHAT, [user("Text.")])] == expected

"""Each form in which people have images gives the same prompt, and none stays in memory."""

import base64
import csv
import gc
import io
import json
import pickle
import shutil
import tracemalloc
import weakref
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.image_files import decode
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import check_lengths, lengths, load_data
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.passed_objects import PassedObject, object_name, sharing
from tests.support.recorded import write_jsonl
from tests.support.tiny_vision import png, real_inputs, real_processor, user

A, B = png((40, 24), 1), png((17, 30), 2)
FIRST, BETWEEN = [user(A, B, "Which is larger?")], [user("Is ", A, " larger than ", B, "?")]
QUESTION, MARKED = "Which is larger?", "Is <image> larger than <image>?"


def opened(data):
    return PIL.Image.open(io.BytesIO(data))


def encoded(data):
    return base64.b64encode(data).decode()


def asking(content, **more):
    return [{"role": "user", "content": content, **more}]


def around(part):
    texts = [{"type": "text", "text": text} for text in ("Is ", " larger than ", "?")]
    return asking([texts[0], part(A), texts[1], part(B), texts[2]])


def named(data):
    return "pictures/a.png" if data == A else "pictures/b.png"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data" / "pictures").mkdir(parents=True)
    for data in (A, B):
        (tmp_path / "data" / named(data)).write_bytes(data)
    return tmp_path / "data"


@pytest.fixture(scope="module")
def codec(tiny_vision_model):
    return Codec(Path(tiny_vision_model("qwen3_vl")), DataConfig(chat_template=True), sees_images=True)


def load(folder, kind, rows, for_sft=False, **settings):
    if kind in ("list", "dataset"):
        given = rows if kind == "list" else datasets.Dataset.from_list(rows)
        with sharing({"data.train": PassedObject(pickle.dumps(given))}):
            return load_data(DataConfig(train=object_name("data.train"), **settings), 0, for_sft=for_sft)
    path = folder / f"rows.{kind}"
    if kind == "jsonl":
        write_jsonl(path, rows)
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return load_data(DataConfig(train=str(path), **settings), 0, for_sft=for_sft)


FORMS = {
    "TRL's list": ("list", {"prompt": asking(QUESTION), "images": [opened(A), opened(B)]}, FIRST),
    "TRL's data set": ("dataset", {"prompt": asking(QUESTION), "images": [opened(A), opened(B)]}, FIRST),
    "TRL's one image": ("dataset", {"prompt": asking("What?"), "image": opened(A)}, [user(A, "What?")]),
    "TRL's empty parts": (
        "dataset",
        {"prompt": around(lambda _: {"type": "image", "text": None}), "images": [opened(A), opened(B)]},
        BETWEEN,
    ),
    "verl": ("parquet", {"prompt": asking(MARKED), "images": [{"bytes": x, "path": "1.png"} for x in (A, B)]}, BETWEEN),
    "verl's paths": ("parquet", {"prompt": asking(MARKED), "images": [{"image": named(x)} for x in (A, B)]}, BETWEEN),
    "EasyR1": ("parquet", {"prompt": MARKED, "images": [{"bytes": None, "path": named(A)}, {"bytes": B}]}, BETWEEN),
    "bytes": ("parquet", {"prompt": QUESTION, "images": [A, B]}, FIRST),
    "bytes in parts": ("parquet", {"prompt": BETWEEN}, BETWEEN),
    "objects in parts": ("list", {"prompt": around(lambda x: {"type": "image", "image": opened(x)})}, BETWEEN),
    "paths": ("jsonl", {"prompt": MARKED, "Images": [named(A), named(B)]}, BETWEEN),
    "a table": ("csv", {"prompt": QUESTION, "images": str([named(A), named(B)])}, FIRST),
    "parts in a table": ("csv", {"prompt": json.dumps(around(lambda x: {"type": "image", "url": named(x)}))}, BETWEEN),
    "base64": ("jsonl", {"prompt": QUESTION, "images": [encoded(A), f"data:image/png;base64,{encoded(B)}"]}, FIRST),
    "Ollama": ("jsonl", {"prompt": asking(QUESTION, images=[encoded(A), encoded(B)])}, FIRST),
    "beside the content": ("jsonl", {"prompt": asking("What?", image=named(A))}, [user(A, "What?")]),
    "Qwen": ("jsonl", {"prompt": asking([{"image": named(A)}, {"image": named(B)}, {"text": QUESTION}])}, FIRST),
    "OpenAI": (
        "jsonl",
        {
            "prompt": around(
                lambda x: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(x)}"}}
            )
        },
        BETWEEN,
    ),
    "Anthropic": (
        "parquet",
        {"prompt": around(lambda x: {"type": "image", "source": {"type": "base64", "data": encoded(x)}})},
        BETWEEN,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_real_processors_ids_and_the_same_pixels(folder, codec, tiny_vision_model, name):
    kind, row, expected = FORMS[name]
    text = dict.fromkeys(row) | {"prompt": "Text." if isinstance(row["prompt"], str) else [user("Text.")]}
    text["prompt"] = asking("Text.") if name.startswith(("TRL", "verl")) and "parts" not in name else text["prompt"]
    data = load(folder, kind, [row, text])
    ids, images = codec.encode_with_images(codec.with_read_images(data.train[0]))
    assert ids == real_inputs(real_processor(tiny_vision_model("qwen3_vl")), expected)["input_ids"][0].tolist()
    assert ids == codec.encode(data.train[0])  # as it is measured
    files = [part["image"] for part in expected[0]["content"] if "image" in part]
    assert all(np.array_equal(decode(each.image), opened(file)) for each, file in zip(images, files, strict=True))
    assert codec.render(data.train[1]) == "<s>u:Text.</s>a:"
    moved = shutil.move(folder, folder.with_name("moved"))
    assert load(Path(moved), kind, [row, text]).fingerprint == data.fingerprint


def test_a_column_of_another_name_needs_image_key_and_a_template_may_hold_the_mark(folder, codec):
    rows = [{"problem": "What?", "image_path": named(A)}]
    with pytest.raises(InputError, match=r"'image_path' holds .* data\.image_key"):
        load(folder, "jsonl", rows, prompt_key="problem")
    (prompt,) = load(folder, "jsonl", rows, prompt_template="{problem} <image>", image_key="Image_Path").train
    assert codec.render(prompt) == "<s>u:What? <|vision_start|><|image_pad|><|vision_end|></s>a:"


def test_a_file_needs_no_suffix(folder):
    (folder / "0001").write_bytes(A)
    assert load(folder, "jsonl", [{"prompt": "What?", "image": "0001"}]).train[0].images[0].size == (40, 24)


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("RGB", "BMP"), ("RGB", "TIFF"), ("I;16B", "TIFF")])
def test_base64_of_a_rarer_format_is_an_image_too(folder, mode, kind):
    PIL.Image.new(mode, (9, 7)).save(file := io.BytesIO(), kind)
    (prompt,) = load(folder, "jsonl", [{"prompt": "What?", "image": encoded(file.getvalue())}]).train
    assert [each.read() for each in prompt.images] == [file.getvalue()]


def test_a_row_whose_image_has_only_null_fields_is_text(folder):
    rows = [{"prompt": "What?", "image": {"bytes": data, "path": None}} for data in (A, None)]
    assert [len(prompt.images) for prompt in load(folder, "parquet", rows).train] == [1, 0]


def test_a_mark_is_text_in_a_file_without_the_image_column(folder):
    rows = {"prompt": "What?", "image": named(A)}, {"prompt": "What is SVG's <image>?"}
    paths = [write_jsonl(folder / f"{number}.jsonl", [row]) for number, row in enumerate(rows)]
    assert load_data(DataConfig(train=paths), 0).train[1].content == rows[1]["prompt"]


def test_an_unseen_column_is_not_shown(folder):
    (prompt,) = load(folder, "jsonl", [{"prompt": "<image>", "image": named(A)}], unseen_columns=("Image",)).train
    assert (prompt.content, prompt.images, prompt.columns["image"]) == ("<image>", (), named(A))


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": MARKED, "images": [named(A)]}, r"2 <image> mark\(s\), but 1 image"),
        ({"prompt": "<image>", "images": [named(A)] * 2}, r"1 <image> mark\(s\), but 2 image"),
        ({"prompt": "<image>"}, r"<image> mark\(s\), but 0 images"),
        ({"prompt": "<image>", "images": []}, r"<image> mark\(s\), but 0 images"),
        ({"prompt": around(lambda _: {"type": "image"}), "image": named(A)}, r"2 image part\(s\) .* but 1 image"),
        ({"prompt": "What?", "image": "pictures/c.png"}, "there is no image file .*data/pictures/c.png"),
        ({"prompt": "What?", "image": "pictures/c"}, "has images in other rows, but here 'pictures/c'"),
        ({"prompt": "<img>", "image": "pictures"}, r"there is no image file .* data\.unseen_columns"),
        ({"prompt": "<image>", "image": "rows.jsonl"}, "rows.jsonl: the image is damaged"),
        ({"prompt": "What?", "image": "https://example.invalid/a.png"}, "is a URL, and nothing is fetched"),
        ({"prompt": around(lambda _: {"type": "image_url", "image_url": "s3://a/b"})}, "is a URL"),
        ({"prompt": "What?", "image": "data:image/png;base64,AAAAA"}, "not valid base64"),
        ({"prompt": "What?", "image": [[0, 1], [1, 0]]}, "an image is a path, bytes"),
        ({"prompt": "What?", "images": [{"image": named(A), "max_pixels": 99}]}, "its own max_pixels"),
        ({"prompt": "What?", "image": named(A), "images": [named(B)]}, "both 'image' and 'images'"),
        ({"prompt": "What?", "image": named(A), "video": "a.mp4"}, "video or audio is not supported"),
        ({"prompt": asking([{"image": named(A)}, {"type": "audio"}])}, "video or audio is not supported"),
        ({"prompt": [user("A"), {"role": "assistant", "content": [{"image": named(A)}]}]}, "assistant message has"),
        ({"prompt": "What? \ufdd1", "image": named(A)}, "noncharacter"),
    ],
)
def test_a_bad_row_is_named(folder, row, words):
    with pytest.raises(InputError, match=f"rows.jsonl:2: .*{words}"):
        load(folder, "jsonl", [{"prompt": "Fine.", "image": named(A)}, row])


def test_a_file_that_is_cut_off_or_gone_is_named_when_it_is_drawn(folder, codec):
    (folder / named(A)).write_bytes(A[:400])
    data = load(folder, "jsonl", [{"prompt": "What?", "images": names} for names in ([named(B), named(A)], [named(B)])])
    with pytest.raises(InputError, match=r"rows.jsonl:1: image 2 \(pictures/a.png\): the image is damaged"):
        codec.with_read_images(data.train[0])
    (folder / named(B)).unlink()
    with pytest.raises(InputError, match=r"rows.jsonl:2: image 1 .*No such file"):
        codec.with_read_images(data.train[1])


def test_one_question_about_other_pictures_is_no_repeat_and_another_picture_is_other_data(folder):
    rows = [{"prompt": "How many?", "image": png((8, 8), seed)} for seed in range(5)]
    assert len(load(folder, "parquet", rows, eval_split=1).train) == 4
    assert len(load(folder, "parquet", rows * 2, eval_split=1).train) == 8
    as_objects = [row | {"image": opened(row["image"])} for row in rows]
    for kind, given in (("parquet", rows), ("list", as_objects)):
        assert load(folder, kind, given[:2]).fingerprint != load(folder, kind, given[::4]).fingerprint


def test_no_image_stays_in_memory(folder, codec):
    rows = [{"prompt": "What?", "image": {"bytes": png((128, 128), seed)}} for seed in range(100)]
    load(folder, "parquet", rows)
    tracemalloc.start()
    try:
        data = load_data(DataConfig(train=str(folder / "rows.parquet")), 0)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    total = sum(len(row["image"]["bytes"]) for row in rows)
    assert held < total / 10
    assert peak < total / 2
    drawn = codec.with_read_images(data.train[7])
    assert drawn.images[0].data == rows[7]["image"]["bytes"]
    image, drawn = weakref.ref(drawn.images[0]), None
    gc.collect()
    assert image() is None


@pytest.mark.parametrize("exact_rows", [0, 100])
def test_lengths_count_the_placeholders(folder, codec, monkeypatch, exact_rows):
    monkeypatch.setattr(lengths, "_EXACT_ROWS", exact_rows)
    rows = [{"prompt": "?", "images": [named(B)] * count} for count in (1, 2, 3, 9)]
    data, config = load(folder, "jsonl", rows), DataConfig(drop_overlong=True)
    third = len(codec.encode_with_images(codec.with_read_images(data.train[2]))[0])
    for room, count in ((third - 1, 2), (third, 3), (10_000, 4)):
        kept, longest = check_lengths(data, codec, config, room)
        assert len(kept.train) == count
        assert len(codec.encode(kept.train[count - 1])) <= longest <= room

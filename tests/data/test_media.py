"""Media that the model would not get is refused by name, in each form in which people have it."""

import base64
import io

import datasets
import pytest
from PIL import Image

import megatron_grpo
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import load_data
from megatron_grpo.errors import InputError
from tests.support.recorded import write_jsonl

PICTURE = Image.new("RGB", (2, 2))
PICTURE.save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
ENCODED = base64.b64encode(PNG).decode()
REFUSAL = "(the model has no vision tower|training on video or audio is not supported)"


def asking(content, **more):
    return [{"role": "user", "content": content, **more}]


def read(path, sees_images=False):
    return load_data(DataConfig(train=str(path)), 0, sees_images=sees_images).train


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("images", {"images": ["a/1.PNG"], "prompt": asking("<image>How many?")}),
        ("image", {"Image": "coco/1.jpg"}),
        ("images", {"images": "['a.jpeg', 'b.jpeg']"}),
        ("image_url", {"image_url": "https://example.invalid/1?size=2"}),
        ("images", {"images": [{"image": "file:///1"}]}),
        ("image", {"image": "000123", "prompt": "<image>\nHow many?"}),
        ("chart", {"chart": f"data:image/png;base64,{ENCODED}"}),
        ("figure", {"figure": ENCODED}),
        ("file_name", {"file_name": "1.png", "prompt": "See <image 1>."}),
        ("pixel_values", {"pixel_values": [[0, 1], [1, 0]]}),
        ("videos", {"videos": ["1.mp4"]}),
        ("image", {"prompt": asking([{"type": "image"}, {"type": "text", "text": "How many?"}])}),
        ("image_url", {"prompt": asking([{"type": "image_url", "image_url": {"url": "https://example.invalid/1"}}])}),
        ("image", {"prompt": asking([{"image": "1.png"}, {"text": "How many?"}])}),
        ("images", {"prompt": asking("How many?", images=[ENCODED])}),
    ],
)
def test_a_json_row_with_an_image_is_refused_with_its_line_and_name(tmp_path, name, row):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Text alone."}, {"prompt": "How many?"} | row])
    with pytest.raises(InputError, match=rf"rows.jsonl:2: .*'{name}'.*{REFUSAL}"):
        read(path)


@pytest.mark.parametrize(
    ("name", "value"),
    [("images", [{"bytes": PNG, "path": None}]), ("images", [PNG]), ("image", PICTURE), ("diagram", [PICTURE])],
)
def test_images_in_parquet_and_from_python_are_refused(tiny_model, tmp_path, name, value):
    rows = [{"prompt": asking("How many?"), name: value}]
    (dataset := datasets.Dataset.from_list(rows)).to_parquet(tmp_path / "rows.parquet")
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": tiny_model()},
        "rewards": "tests.support.custom:high_tokens",
    }
    for data in (str(tmp_path / "rows.parquet"), dataset, rows):
        with pytest.raises(InputError, match=f"'{name}'.*{REFUSAL}"):
            megatron_grpo.train(config | {"data": {"train": data}, "rewards": [config["rewards"]]})


@pytest.mark.parametrize("sees_images", [False, True])
def test_text_that_only_resembles_image_data_is_read(tmp_path, sees_images):
    rows = [
        {"prompt": "Fix the bug.", "image": "swebench/sweb.eval.x86_64.django:latest", "output": "plot.png"},
        {"prompt": "What does SVG's <image> do?", "images": [], "image": None, "video": ""},
        {"prompt": "Which file does the page's <img> show?", "answer": "logo.png"},
        {"prompt": "Draw it in SVG.", "reference_image": ENCODED, "image_id": 7},
        {"prompt": asking([{"type": "text", "text": "Convert a.png", "image": None}])},
    ]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert len(prompts := read(path, sees_images)) == len(rows)
    assert not prompts.has_images
    assert prompts.fingerprint == read(path).fingerprint


def test_a_column_that_is_named_as_unseen_is_left_to_rewards(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Price it.", "Image_URL": "https://shop.example/1.png"}])
    with pytest.raises(InputError, match=r"name it in data\.unseen_columns"):
        read(path)
    (row,) = load_data(DataConfig(train=str(path), unseen_columns=("image_url",)), 0).train
    assert row.columns["image_url"].endswith("1.png")

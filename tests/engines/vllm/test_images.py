"""Which requests carry an image's pixels, on a stand-in server. test_real_images.py checks what they hold."""

from pathlib import Path

import pytest
import torch

from megatron_grpo.engines.vllm import generation
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.models.vision.tower import Tower, with_served_tower
from megatron_grpo.records import Request
from tests.support.image_rows import PICTURES, lay_out
from tests.support.vllm.fake_vllm import GENERATE
from tests.support.vllm.servers import SAMPLING, generate, sync

WITH_TOWER = {"language_model_only": False, "mm_processor_cache_gb": 4, "mm_processor_cache_type": "lru"}


@pytest.fixture
def folder(tiny_vision_model):
    return Path(tiny_vision_model("idefics3"))


@pytest.fixture
def attach(make_engine, fake, folder):
    def make(served=True, **settings):
        source = with_served_tower(open_model(str(folder))) if served else open_model(str(folder))
        fake.config["model_config"] |= {"model": str(folder), "multimodal_config": WITH_TOWER | settings}
        shapes, tower = source.architecture.streamed(), Tower(source, {}, torch.float32, torch.device("cpu"))
        engine = make_engine(folder, {"shapes": shapes, "tower": tower}, urls=[fake.url])
        sync(engine, {name: torch.zeros(shape) for name, shape in shapes.items()}, 1)
        return engine

    return make


def asking(folder, *pictures, count=1):
    ids, placed = lay_out(folder, [5, *pictures, 6])
    return [Request("row 7", ids, SAMPLING, seed, placed) for seed in range(count)]


def tiles(body, with_pixels):
    features = body["features"]
    pairs = zip(features["mm_hashes"]["image"], features["kwargs_data"]["image"], strict=True)
    return [name for name, pixels in pairs if bool(pixels) == with_pixels]


def test_pixels_go_once_and_before_their_names_and_again_after_a_miss(attach, fake, folder, monkeypatch):
    monkeypatch.setattr(generation, "RETRY_DELAYS", (0,))
    engine, cache = attach(), []

    def answer(body):
        cache.extend(tiles(body, with_pixels=True))
        return fake.completion(body) if set(tiles(body, with_pixels=False)) <= set(cache) else (500, {})

    fake.routes[GENERATE] = answer
    a, twin, b, *_ = PICTURES
    asked = [*asking(folder, a, count=4), *asking(folder, twin, count=4), *asking(folder, a, b, count=2)]
    generate(engine, asked)
    assert len(fake.requests) == len(asked) + 3
    assert len(cache) == len(set(cache)) == sum(len(each.runs) for each in asking(folder, a, twin, b)[0].images)
    assert "/reset_encoder_cache" in fake.calls
    cache.clear()
    assert generate(engine, asked[:1])[0].ids
    assert cache


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"language_model_only": True}, "start it without --language-model-only"),
        ({"mm_device_do_normalize": True}, "needs --no-mm-device-do-normalize"),
        ({"mm_processor_cache_gb": 0}, "--mm-processor-cache-type, above 0 GiB"),
    ],
)
def test_a_server_that_would_misread_images_is_refused(attach, settings, words):
    with pytest.raises(InputError, match=words):
        attach(**settings)


def test_a_tools_image_in_a_run_without_a_served_tower_names_the_setting(attach, folder):
    with pytest.raises(InputError, match=r"row 7 has an image.*vllm\.images=true"):
        generate(attach(served=False, language_model_only=True), asking(folder, PICTURES[0]))

"""The embedded engine with images, against float64 transformers."""

import gc
from contextlib import closing

import pytest
import torch
import transformers

from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.embedded import EmbeddedEngine, prefill
from megatron_grpo.models import open_model
from megatron_grpo.models.vision.tower import Tower, with_trained_tower
from megatron_grpo.records import Request, Sampling
from megatron_grpo.sync.folder import read_buckets
from tests.support.embedded import CPU, complete
from tests.support.image_rows import PICTURES, TOWER, lay_out, load_with_tower, transformers_inputs
from tests.support.tiny import GEMMA4_SMALL
from tests.support.tiny_vision import FIRST_ADDED

A, TWIN, B, C, *_ = PICTURES
PROMPTS = [[5, 6, A, 7], [5, 6, TWIN, 7], [5, 6, A, 7], [5, 6, A, FIRST_ADDED, B, C, 9], [B, 8], [5, 6, 7]]


def open_engine(source):
    tower = Tower(source, {}, torch.float32, CPU)
    context = EngineContext(source.folder, source.architecture.streamed(), torch.float32, CPU, 400, tower=tower)
    engine = EmbeddedEngine(source.architecture, context, RolloutConfig())
    engine.load_weights(read_buckets(source, torch.float32, CPU, 1 << 20), version=0)
    return engine, tower


def requests_of(folder, prompts):
    laid_out = (lay_out(folder, prompt) for prompt in prompts)
    return [
        Request("a", ids, Sampling(6, 1.0, frozenset()), seed, placed) for seed, (ids, placed) in enumerate(laid_out)
    ]


@torch.no_grad()
def assert_sampled_from(model, folder, requests, completions):
    for request, done in zip(requests, completions, strict=True):
        # The reference reads its last id as a placeholder.
        ids = done.ids[: [*done.ids, model.config.image_token_id].index(model.config.image_token_id)]
        logits = model(**transformers_inputs(folder, request.prompt_ids + ids, request.images)).logits[0]
        wanted = logits[len(request.prompt_ids) - 1 : -1].log_softmax(1)[range(len(ids)), ids]
        assert done.logprobs[: len(ids)] == pytest.approx(wanted.tolist(), abs=3e-5)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4"])
def test_turns_with_images_in_chunks_of_any_size(tiny_vision_model, monkeypatch, family):
    if family == "gemma4" and transformers.__version__.startswith("5.17."):
        pytest.skip("that version's processor for Gemma 4 needs torchvision")
    folder = tiny_vision_model(family, **GEMMA4_SMALL if family == "gemma4" else {})
    model, first = load_with_tower(folder), requests_of(folder, PROMPTS)
    engine, tower = open_engine(open_model(folder))
    with closing(engine):
        for most in (2048, 7):
            monkeypatch.setitem(prefill._MOST_TOKENS, "cpu", most)
            engine.forget_prefixes()
            assert_sampled_from(model, folder, first, replies := complete(engine, first))
            known = [[min(token, FIRST_ADDED) for token in done.ids] for done in replies]
            second = requests_of(folder, [[*prompt, *ids, C, 4] for prompt, ids in zip(PROMPTS, known, strict=True)])
            assert_sampled_from(model, folder, second, complete(engine, second))
        assert tower.passes == 4


@pytest.mark.parametrize(("room", "passes"), [(0, 4), (1 << 20, 2)])
def test_features_outlast_their_requests_only_while_there_is_room(tiny_vision_model, monkeypatch, room, passes):
    monkeypatch.setattr("megatron_grpo.models.vision.tower._RECENT_BYTES", room)
    folder = tiny_vision_model("gemma3")
    engine, tower = open_engine(open_model(folder))
    with closing(engine):
        for prompts in (PROMPTS[:3], [[5]]) * 2:
            complete(engine, requests_of(folder, prompts))
            engine.forget_prefixes()
            gc.collect()
    assert tower.passes == passes


def test_features_do_not_outlive_a_trained_towers_weights(tiny_vision_model):
    folder = tiny_vision_model("qwen3_vl")
    source, model = with_trained_tower(open_model(folder)), load_with_tower(folder)
    engine, _ = open_engine(source)
    requests = requests_of(folder, PROMPTS)
    with closing(engine):
        assert_sampled_from(model, folder, requests, complete(engine, requests))
        buckets = list(read_buckets(source, torch.float32, CPU, 1 << 20))
        for release in (False, True):
            stored = (pair for bucket in buckets for pair in bucket.tensors().items())
            for name, tensor in (*stored, *model.state_dict().items()):
                tensor.mul_(1.25 if TOWER.match(name) else 1)
            if release:
                engine.release()
            engine.load_weights(buckets, version=1)
            assert_sampled_from(model, folder, requests, complete(engine, requests))

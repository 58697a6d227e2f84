"""Real vLLM follows the weights of each family. A start costs half a minute, so each server combines several quirks."""

import base64
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from megatron_grpo.models import open_model
from megatron_grpo.sync.folder import read_buckets
from tests.support import hub_folders
from tests.support.runs import train
from tests.support.tiny import DELTA_NETS, GEMMA4_EXPERTS, GEMMA4_SMALL, TOWERS, YARN, save_tiny_model
from tests.support.vllm.servers import (
    LONG_PROMPT,
    SAMPLING,
    gap,
    generate,
    in_both_formats,
    real_executable,
    requests,
    unsynced_gap,
)

pytestmark = pytest.mark.vllm
# Sizes that vLLM's CPU kernels take, and fields of the hub's configs for which it lacks transformers' defaults.
EXPERTS = {"hidden_size": 64, "moe_intermediate_size": 32}
SIZES = {
    "deepseek_v3": {
        **EXPERTS,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "gemma3": {"head_dim": 32},
    "glm4_moe": EXPERTS | {"head_dim": 32},
    "gpt_oss": {
        "head_dim": 32,
        "hidden_size": 64,
        "intermediate_size": 32,
        "rope_parameters": YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0},
    },
    "mistral": {"head_dim": 32, "sliding_window": None},
    "phi3": {"hidden_size": 128},
    "qwen3_5_moe": {
        **EXPERTS,
        "head_dim": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": DELTA_NETS["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    },
    "smollm3": {"hidden_size": 128},
}
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 0.5}  # transformers' own bfloat16 is up to 0.4 off on these models


@pytest.fixture
def draw(tmp_path):
    return lambda family, seed: save_tiny_model(tmp_path / f"{family}-{seed}", family, seed, **SIZES[family])


@pytest.fixture
def start(make_engine):
    def make(folder, dtype=torch.float32, **vllm):
        return make_engine(Path(folder), {"dtype": dtype}, executable=real_executable(), **vllm)

    return make


def reference(folder):
    has_tower = json.loads((folder / "config.json").read_text())["model_type"] in TOWERS
    builder = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return builder.from_pretrained(folder, dtype=torch.float32)


def assert_follows(engine, folder, version, dtype=torch.float32):
    engine.load_weights(read_buckets(open_model(str(folder)), dtype, torch.device("cpu"), 20_000), version)
    model, asked = reference(folder), requests(1) + requests(1, prompt=LONG_PROMPT[:3])
    answers = zip(asked, generate(engine, asked), strict=True)
    gaps = sorted(gap(model, request.prompt_ids, done.ids, done.logprobs) for request, done in answers)
    assert gaps[-1 if dtype == torch.float32 else -2] < LIMITS[dtype]  # rounding may send a token to another expert


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gemma3", "phi3", "smollm3"])
def test_two_syncs_leave_nothing_of_the_weights_before(start, draw, family):
    engine = start(draw(family, 0))
    for version in (1, 2):
        assert_follows(engine, draw(family, version), version)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [GEMMA4_SMALL, GEMMA4_EXPERTS | EXPERTS], ids=["small", "experts"])
def test_gemma_4_follows(start, tmp_path, shape):
    sizes = shape | {"head_dim": 32, "global_head_dim": 64}
    first, *others = (save_tiny_model(tmp_path / str(seed), "gemma4_text", seed, **sizes) for seed in range(3))
    engine = start(first)
    for version, folder in enumerate(others, 1):
        assert_follows(engine, folder, version)


@pytest.mark.sweep
def test_a_mistral_folder_in_both_formats_is_served_from_hugging_faces(start, draw, tmp_path):
    engine = start(in_both_formats(first := draw("mistral", 0), tmp_path / "both"))
    assert unsynced_gap(reference(first), engine.urls[0]) < LIMITS[torch.float32]
    assert_follows(engine, draw("mistral", 1), 1)


def test_gpt_oss_starts_from_mxfp4_and_its_stacked_experts_follow(start, draw, tmp_path):
    engine = start(hub_folders.gpt_oss_in_mxfp4(draw("gpt_oss", 0), tmp_path / "mxfp4")[0])
    for version in (1, 2):
        assert_follows(engine, draw("gpt_oss", version), version)


@pytest.mark.sweep
def test_kimi_starts_from_fp8_without_its_code_and_stops_at_texts(start, draw, tmp_path):
    hub_folders.kimi_in_fp8(draw("deepseek_v3", 0), folder := tmp_path / "kimi")
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(bytes([n])).decode()} {n}\n" for n in range(256))
    )
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "TikTokenTokenizer", "auto_map": code})
    )
    engine = start(folder)
    for version in (1, 2):
        assert_follows(engine, draw("deepseek_v3", version), version)
    sampling = replace(SAMPLING, max_new_tokens=90, temperature=2.0, stop_ids=frozenset(), stop_texts=tuple("ABCDEFGH"))
    completions = generate(engine, requests(1, size=4, prompt=[5], sampling=sampling))
    stopped = [chr(done.ids[-1]) for done in completions if done.finish_reason == "stop"]
    assert stopped
    assert set(stopped) <= set(sampling.stop_texts)


@pytest.mark.sweep
def test_glms_float32_correction_follows_bfloat16_weights_by_each_transport(start, draw):
    first = draw("glm4_moe", 0)
    urls = start(first, torch.bfloat16).urls
    for version, transport in enumerate(("broadcast", "shared", "folder"), 1):
        engine = start(first, torch.bfloat16, urls=urls, transport=transport)
        assert_follows(engine, draw("glm4_moe", version), version, torch.bfloat16)


def test_a_runs_export_of_qwen3_5_loads_as_it_is_and_follows(start, draw, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "1 + 1 ="}\n')
    (tmp_path / "reward.py").write_text("def first(completion_ids, **_): return [ids[0] for ids in completion_ids]")
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": hub_folders.qwen3_5(draw("qwen3_5_moe", 0), tmp_path / "hub")},
        "data": {"train": str(tmp_path / "prompts.jsonl")},
        "rewards": [{"function": f"{tmp_path / 'reward.py'}:first"}],
        "rollout": {"prompts_per_step": 1, "group_size": 4, "max_new_tokens": 4},
        "train": {"steps": 1},
    }
    export = train(config).folder / "model"
    engine = start(export, torch.bfloat16)
    assert unsynced_gap(reference(export), engine.urls[0]) < LIMITS[torch.bfloat16]
    for version in (1, 2):
        assert_follows(engine, draw("qwen3_5_moe", version), version, torch.bfloat16)

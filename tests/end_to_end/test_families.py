"""Folders as the hub has them go in, and whole ones come out, also after a resume at another layout."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_grpo.chat.tokenizer import load_tokenizer
from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.sync.folder import read_buckets
from tests.support import hub_folders, oracle
from tests.support.ranks import run_ranks
from tests.support.recorded import cut, dialogues, merged, replay_config, write_jsonl
from tests.support.runs import Run, stored_tensors
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_EXPERTS, GEMMA4_SMALL, tiny_tokenizer

STEPS = [[record | {"step": step} for record in cut(dialogues(step, groups=2))] for step in (1, 2)]
ADAM = {"lr": 3e-3, "eps": 1e-4}
WIDE_GPT_OSS = {"hidden_size": 64, "intermediate_size": 96}  # expert TP cuts a group of 32 values in two


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    """Each with one of the same weights that transformers loads here."""
    root = tmp_path_factory.mktemp("hub")
    same = {
        "qwen3_5": hub_folders.qwen3_5(tiny_model("qwen3_5"), root / "dense"),
        "qwen3_5_moe": hub_folders.qwen3_5(tiny_model("qwen3_5_moe"), root / "sparse"),
        "gemma4": hub_folders.gemma4(tiny_model("gemma4", **GEMMA4_SMALL), root / "gemma4"),
        "gemma4_text": tiny_model("gemma4_text", **GEMMA4_EXPERTS),
        **{name: tiny_model(name) for name in ("gemma3", "glm4_moe", "phi3", "smollm3", "qwen3_5_text", "mistral")},
    }
    return {name: (folder, folder) for name, folder in same.items()} | {
        "kimi_k2": hub_folders.kimi_in_fp8(tiny_model("deepseek_v3"), root / "kimi"),
        "gpt_oss": hub_folders.gpt_oss_in_mxfp4(tiny_model("gpt_oss", **WIDE_GPT_OSS), root / "gpt-oss"),
    }


def _train_each(configs):
    import megatron_grpo
    from megatron_grpo.parallel.world import join_world

    with join_world():
        for config in configs:
            megatron_grpo.train(config)


@pytest.mark.parametrize(
    "names",
    swept_after(
        1,
        [
            "qwen3_5_moe",
            "kimi_k2 gpt_oss glm4_moe",
            "qwen3_5 qwen3_5_text gemma3 phi3 smollm3 mistral",
            "gemma4 gemma4_text",
        ],
    ),
)
def test_a_run_resumes_at_another_layout_and_exports_a_whole_folder(folders, names, tmp_path):
    folders = {name: folders[name] for name in names.split()}
    rollouts = write_jsonl(tmp_path / "rollouts.jsonl", STEPS[0] + STEPS[1])
    sections = {"optimizer": ADAM | {"max_grad_norm": None}, "checkpoint": {"every": 1}}
    configs = {name: replay_config(pair[0], rollouts, tmp_path / name, **sections) for name, pair in folders.items()}

    def at(step, parallel, sparse):
        return [
            merged(config, {"train": {"steps": step}, "parallel": parallel | (sparse if has_experts[name] else {})})
            for name, config in configs.items()
        ]

    has_experts = {name: open_model(pair[0]).architecture.experts for name, pair in folders.items()}
    run_ranks(4, _train_each, at(1, {"tensor": 2, "sequence": True, "data": 2}, {"expert": 2}))
    run_ranks(4, _train_each, at(2, {"context" if "gemma4" in folders else "pipeline": 2, "data": 2}, {}))
    for name, (folder, plain) in folders.items():
        model, exported = oracle.load(plain), Path(configs[name]["output_dir"], "model")
        adam = torch.optim.Adam(model.parameters(), **ADAM)
        for records in STEPS:
            oracle.train_step(model, None, records, {}, optimizer=adam.step)
        assert main(["export", configs[name]["output_dir"], str(tmp_path / f"{name}-export")]) == 0
        tensors, source = Run(configs[name]).weights, open_model(folder)
        assert oracle.worst_error(stored_tensors(tmp_path / f"{name}-export"), tensors)[0] == 0
        stored = load_file(Path(plain, "model.safetensors"))
        untrained = tensors.keys() - source.architecture.shapes().keys()
        parts = ("vision", "visual", "modal", "audio", "mtp.", "correction_bias", "layer_scalar")
        parts += (".5.self_attn.k_",) if name == "gemma4" else ("layers.4.",)
        assert untrained == {key for key in stored if any(part in key for part in parts)}
        for key in untrained:
            assert torch.equal(tensors[key], stored[key].to(tensors[key].dtype))
            assert tensors[key].dtype == stored[key].dtype or "eh_proj" in key
        fields = json.loads((exported / "config.json").read_text())
        assert "quantization_config" not in fields
        if name == "kimi_k2":  # transformers would run the folder's code
            (exported / "config.json").write_text(json.dumps(fields | {"model_type": "deepseek_v3"}))
        if "vision_config" in fields:
            _, report = transformers.AutoModelForImageTextToText.from_pretrained(exported, output_loading_info=True)
            assert not report["missing_keys"], name
            assert (exported / "preprocessor_config.json").exists() == name.startswith("qwen")
        error, worst = oracle.worst_error(oracle.hub_tensors(oracle.load(exported)), oracle.hub_tensors(model))
        assert error < 1e-4, (name, worst)


@pytest.mark.parametrize("name", ["kimi_k2", "gpt_oss", "qwen3_5_moe"])
def test_any_box_of_a_tensor_reads_as_that_part_of_the_plain_one(folders, tiny_model, name):
    source, draw = open_model(folders[name][0]), random.Random(0)
    plain = load_file(Path(tiny_model(name) if name == "qwen3_5_moe" else folders[name][1], "model.safetensors"))
    for key, shape in source.architecture.streamed().items():
        assert torch.equal(source.read(key), plain[key])
        box = tuple(slice(*sorted(draw.sample(range(size + 1), 2))) for size in shape)
        assert torch.equal(source.read(key, box), plain[key][box])


def test_a_routers_correction_is_not_rounded_in_a_bfloat16_stream(tiny_model):
    buckets = read_buckets(open_model(tiny_model("glm4_moe")), torch.bfloat16, torch.device("cpu"), 1 << 20)
    name, stored = "model.layers.1.mlp.gate.e_score_correction_bias", Path(tiny_model("glm4_moe"), "model.safetensors")
    assert torch.equal(list(buckets)[-1].tensors()[name], load_file(stored)[name])


def test_kimis_config_does_not_stop_its_tokenizer_from_loading(folders):
    assert load_tokenizer(Path(folders["kimi_k2"][0])).encode("ab") == tiny_tokenizer().encode("ab")


SCALES = "model.layers.0.mlp.up_proj.weight_scale_inv"
PACKED = "model.layers.0.mlp.experts.down_proj"


def without(key):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name != key}


def replacing(key, change):
    return lambda tensors: tensors | {key: change(tensors[key])}


@pytest.mark.parametrize(
    ("name", "change", "fields", "message"),
    [
        ("kimi_k2", without(SCALES), {}, "up_proj.weight is in FP8, but its scales"),
        ("kimi_k2", replacing(SCALES, lambda scales: scales[1:]), {}, r"weight_scale_inv has shape \(5, 3\)"),
        ("kimi_k2", replacing(SCALES, lambda scales: scales.byte()), {}, "weight_scale_inv holds integers"),
        ("kimi_k2", dict, {"quantization_config": None}, "weight_scale_inv is no part of the model"),
        ("kimi_k2", dict, {"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq' is not supported"),
        (
            "kimi_k2",
            dict,
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0]}},
            "weight_block_size",
        ),
        ("kimi_k2", without("model.layers.2.mlp.gate.e_score_correction_bias"), {}, "lack .*e_score_correction_bias"),
        ("kimi_k2", dict, {"num_nextn_predict_layers": 0}, r"layers\.4\..* is no part of the model"),
        ("gpt_oss", without(f"{PACKED}_scales"), {}, "down_proj_blocks"),
        ("gpt_oss", replacing(f"{PACKED}_scales", lambda scales: scales[0]), {}, "down_proj_blocks has shape"),
        ("gpt_oss", replacing(f"{PACKED}_scales", lambda scales: scales.float()), {}, "must hold bytes"),
    ],
    ids=range(11),
)
def test_a_broken_quantized_folder_is_refused_by_name(folders, tmp_path, name, change, fields, message):
    with pytest.raises(InputError, match=message):
        open_model(hub_folders.rewritten(folders[name][0], tmp_path / "broken", change, **fields))

"""Which tensors `model.quantize` covers, against transformers on bitsandbytes' own layers."""

import json
import shutil
from pathlib import Path

import pytest

from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.models.packing import held_bytes, unpacked_bytes
from megatron_grpo.models.quantization import with_quantization
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.session.models import open_frozen, open_policy
from tests.support.adapters import with_tower
from tests.support.hub_folders import rewritten
from tests.support.quantized import in_fp8, load_in_4bit, saved_in_4bit, stored_cases
from tests.support.recorded import merged, replay_config
from tests.support.sweep import swept_after
from tests.support.tiny import FAMILY_SIZES, GEMMA4_EXPERTS, GEMMA4_SMALL

SPARED = ["lm_head", "router.proj", "model.(visual|vision|embed_vision|multi_modal|connector).*"]  # as the docs have it
MODELS = [("qwen3_5_moe", {}), ("gemma4", GEMMA4_SMALL | GEMMA4_EXPERTS), ("gemma3", {})]
MODELS += [(family, {}) for family in FAMILY_SIZES]


def config_of(folder, setting, model=(), **sections):
    base = replay_config(folder, lora={"rank": 2}, **sections)
    return parse_config(merged(base, {"model": {"quantize": setting, **dict(model)}}))


def opened(folder, setting, weights=True):
    return open_policy(config_of(folder, setting), None, weights)


@pytest.mark.parametrize(("family", "sizes"), swept_after(2, MODELS), ids=[family for family, _ in MODELS])
def test_nf4_covers_what_transformers_quantizes_and_the_experts(tiny_model, family, sizes):
    folder = tiny_model(family, **sizes)
    skips = {"llm_int8_skip_modules": SPARED} if with_tower(folder) else {}
    theirs = load_in_4bit(folder, with_tower(folder), bnb_4bit_quant_type="nf4", **skips)
    expected = {name for name, each in theirs.get_decoder().named_parameters() if hasattr(each, "quant_state")}
    model = opened(folder, "nf4").architecture
    ours = {name.removeprefix(model.names.trunk) for name in model.quantization.tensors}
    assert {name for name in ours if ".experts." not in name} == expected
    assert any(".experts." in name for name in ours) == bool(model.experts)


def test_config_json_alone_tells_what_the_files_hold(tiny_model, tmp_path):
    for index, (folder, _) in enumerate(stored_cases(tiny_model)):
        bare = shutil.copytree(folder, tmp_path / str(index), ignore=shutil.ignore_patterns("*.safetensors"))
        stated, found = (opened(str(each), "stored", weights=False).architecture for each in (bare, folder))
        assert stated.quantization.format == found.quantization.format
        assert stated.quantized_parameters == found.quantized_parameters


def test_the_bytes_of_real_models(tiny_model, tmp_path):
    def sized(name, setting, family, **fields):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": family} | fields))
        return with_quantization(open_model(str(folder), weights=False), setting).architecture

    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    qwen = sized("qwen", "nf4", "qwen3", hidden_size=5120, intermediate_size=25_600, head_dim=128, **heads)
    matrices = 5120 * (3 * 25_600 + 128 * (2 * 64 + 2 * 8))
    assert held_bytes(qwen, 0, Layout(), 2) == matrices * 4.5 / 8 + 2 * 2 * (5120 + 128)
    assert unpacked_bytes(qwen, Layout(), 2, on_gpu=True) == 2 * 5120 * 2 * 25_600
    gpt_oss = sized("120b", "stored", "gpt_oss", quantization_config={"quant_method": "mxfp4"})
    experts = 128 * 3 * 2880 * 2880 * 4.25 / 8
    assert experts < held_bytes(gpt_oss, 0, Layout(), 2) < 1.04 * experts
    assert unpacked_bytes(gpt_oss, Layout(), 2, on_gpu=True) == 2**29


def test_nf4_on_a_folder_in_nf4_adds_only_the_experts(tiny_model):
    folder, _ = saved_in_4bit(tiny_model("qwen3_moe"), skipped=("lm_head", "o_proj"))
    for setting, experts in (("stored", set()), ("nf4", {"experts_gate_up", "experts_down"})):
        held = opened(folder, setting).architecture.quantized_parameters
        assert {name.split(".")[2] for name in held} == {"qkv"} | experts


def test_nf4_on_another_format_warns_that_it_rounds_again(tiny_model, caplog):
    opened(in_fp8(tiny_model("deepseek_v3"))[0], "nf4")
    assert "is in fp8, and nf4 rounds it again" in caplog.text


def test_nf4_on_a_merged_model_warns_that_the_adapter_may_be_lost(tiny_model, tmp_path, caplog):
    folder = rewritten(tiny_model(), tmp_path / "merged", megatron_grpo_merged_adapters=["some"])
    opened(folder, "none")
    assert "round away" not in caplog.text
    opened(folder, "nf4")
    assert "has an adapter merged in, whose change nf4 can round away" in caplog.text


def test_only_the_policys_own_model_is_quantized_as_a_teacher_or_reference(tiny_model, tmp_path):
    folder, other = tiny_model(), str(shutil.copytree(tiny_model(), tmp_path / "copy"))
    sections = {"teacher": {"path": other}, "reference": {"path": f"{folder}/"}, "algorithm": {"kl_coef": 0.1}}
    student = opened(folder, "nf4")
    frozen = open_frozen(config_of(folder, "nf4", **sections), student, None, weights=True)
    assert frozen["reference"].architecture == student.architecture
    assert frozen["teacher"].architecture.quantization is None


def test_a_teacher_whose_files_are_quantized_stays_so_beside_a_quantized_policy(tiny_model):
    teacher, _ = saved_in_4bit(tiny_model("qwen2"), nested=True)
    for setting, expected in (("nf4", "stored"), ("none", "none")):
        config = config_of(tiny_model(), setting, teacher={"path": teacher})
        assert open_frozen(config, open_policy(config, None, True), None, True)["teacher"].quantize == expected


def test_a_reference_that_is_the_policys_own_model_has_its_rope_too(tiny_model):
    sections = {"reference": {"path": f"{tiny_model()}/"}, "algorithm": {"kl_coef": 0.1}}
    config = config_of(tiny_model(), "nf4", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, **sections)
    student = open_policy(config, None, True)
    assert open_frozen(config, student, None, True)["reference"].architecture == student.architecture


@pytest.mark.parametrize(
    ("family", "version", "has_experts"),
    [("qwen3_moe", "4.51.3", True), ("qwen3_moe", "5.17.0", False), ("gpt_oss", "4.55.0", False)],
)
def test_config_json_tells_whether_bitsandbytes_had_the_experts(tiny_model, tmp_path, family, version, has_experts):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    settings["llm_int8_skip_modules"] = ["lm_head", "mlp.gate", "model.layers.1.mlp"]  # as in Unsloth's folders
    fields = json.loads(Path(tiny_model(family), "config.json").read_text())
    fields |= {"quantization_config": settings, "transformers_version": version}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    held = with_quantization(open_model(str(tmp_path), weights=False), "stored").architecture.quantized_parameters
    assert ("layers.0.experts_gate_up.weight" in held) == has_experts
    assert "layers.1.experts_gate_up.weight" not in held
    assert "layers.1.qkv.weight" in held


def test_settings_that_cannot_work_are_refused_by_name(tiny_model, tmp_path):
    folder = tiny_model()
    with pytest.raises(InputError, match=r"model\.quantize: nf4 needs LoRA"):
        parse_config(merged(replay_config(folder), {"model": {"quantize": "nf4"}}))
    with pytest.raises(InputError, match=r"needs model\.layers: local"):
        parse_config(
            merged(
                replay_config(folder, lora={"rank": 2}), {"model": {"quantize": "nf4", "layers": "transformer_engine"}}
            )
        )
    claiming = rewritten(folder, tmp_path / "claiming", quantization_config={"quant_method": "mxfp4"})
    for each in (folder, claiming):
        with pytest.raises(InputError, match=r"model\.quantize is stored, but .* holds no quantized weights"):
            opened(each, "stored")

"""A folder that transformers loads gives the same logits here, or is refused by name."""

import json
import re
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.engines.vllm.launch.command import ServerSpec
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.sync.folder import read_buckets, write_description, write_safetensors
from tests.support import oracle
from tests.support.embedded import assert_logprobs_match_transformers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
YARN = {"factor": 4.0, "original_max_position_embeddings": 2048}
PLAIN = {"rope_type": "default", "rope_theta": 1e6}


@pytest.fixture
def variant(tiny_model, tmp_path):
    """A copy of a tiny model, with `rewrite` applied to its tensors. A field of `...` is removed from its config."""

    def make(family, rewrite=dict, **fields):
        folder = shutil.copytree(tiny_model(family), tmp_path / "source")
        tensors = rewrite(load_file(folder / "model.safetensors"))
        save({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text()) | fields
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return folder

    return make


def save(tensors, path):
    save_file(tensors, path, metadata={"format": "pt"})


def fused(tensors):
    for prefix in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return tensors


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def adding(*names):
    return lambda tensors: tensors | {name: torch.ones(64) for name in names}


def assert_loads_and_exports_as_in_transformers(folder):
    assert_logprobs_match_transformers(str(folder))
    source, export = open_model(str(folder)), folder.with_name("export")
    write_description(folder, export, torch.float32)
    write_safetensors(read_buckets(source, torch.float32, torch.device("cpu"), 1 << 30), export)
    ids = torch.arange(40)[None]
    assert torch.equal(oracle.load(export)(ids).logits, oracle.load(folder)(ids).logits)


@pytest.mark.parametrize(
    ("family", "rewrite"),
    [
        pytest.param("qwen3_moe", fused, id="fused experts"),
        pytest.param("qwen3_moe", lambda tensors: renamed(r"^model\.", "")(fused(tensors)), id="fused, no prefix"),
        pytest.param("llama", renamed(r"^model\.", ""), id="no prefix"),
        pytest.param("qwen2", renamed("^", "model."), id="one more prefix"),
        pytest.param("qwen3", renamed(EMBEDDING, HEAD), id="tied, with only the head"),
        pytest.param("llama", adding("model.layers.0.self_attn.rotary_emb.cos_cached", "v_head.weight"), id="extras"),
    ],
)
def test_tensors_are_found_however_they_are_named_tied_or_fused(variant, family, rewrite):
    assert_loads_and_exports_as_in_transformers(variant(family, rewrite))


def test_a_rank_reads_its_slices_of_fused_experts(variant, tiny_model):
    stored_fused, plain = open_model(str(variant("qwen3_moe", fused))), open_model(tiny_model("qwen3_moe"))
    for part in ("gate", "up", "down"):
        for region in ((slice(8, 16),), (slice(None), slice(8, 16))):
            name = f"model.layers.1.mlp.experts.2.{part}_proj.weight"
            assert torch.equal(stored_fused.read(name, region), plain.read(name, region))


@pytest.mark.parametrize("chosen_by", ["its name", "the index", "the config"])
def test_of_several_weight_files_the_one_that_transformers_takes_is_read(variant, chosen_by):
    folder = variant("llama", transformers_weights="new.safetensors" if chosen_by == "the config" else ...)
    tensors = load_file(folder / "model.safetensors")
    for factor, name in ((2, "new.safetensors"), (3, "model-00001-of-00001.safetensors"), (4, "model-old.safetensors")):
        save({key: tensor * factor**0.1 for key, tensor in tensors.items()}, folder / name)
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if chosen_by == "the index":
        (folder / "model.safetensors").unlink()
    assert_loads_and_exports_as_in_transformers(folder)


def _head_that_differs_in_its_last_row(tensors):
    head = tensors[EMBEDDING].clone()
    head[-1, -1] += 1
    return tensors | {HEAD: head}


@pytest.mark.parametrize("weights", [True, False], ids=["train", "check"])
@pytest.mark.parametrize(
    ("family", "rewrite", "message"),
    [
        ("llama", _head_that_differs_in_its_last_row, "set tie_word_embeddings to false"),
        ("llama", adding("model.layers.0.self_attn.q_proj.bias"), r"q_proj\.bias is no part of the model"),
        ("llama", adding("model.layers.0.mlp.up_proj.weight_scale_inv"), "weight_scale_inv is no part"),
        ("llama", adding("model.layers.0.mlp.up_proj.lora_A.default.weight"), "belongs to a PEFT adapter"),
        ("llama", lambda tensors: tensors | {"norm.weight": torch.ones(32)}, r"both hold model\.norm\.weight"),
        ("qwen3", lambda t: t | {"model.norm.weight": t["model.norm.weight"].char()}, r"norm\.weight holds integers"),
        ("llama", renamed("^", "_orig_mod."), r"lack model\.embed_tokens.* they hold _orig_mod\."),
        ("qwen3_moe", lambda t: {n: v.mT.contiguous() if v.ndim == 3 else v for n, v in fused(t).items()}, "has shape"),
    ],
)
def test_weights_that_would_give_another_model_are_refused_by_name(variant, family, rewrite, message, weights):
    with pytest.raises(InputError, match=message):
        open_model(str(variant(family, rewrite)), weights)


def test_check_refuses_weights_that_train_cannot_read_and_needs_none(variant):
    folder = variant("llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="only safetensors are read"):
        open_model(str(folder), weights=False)
    (folder / "pytorch_model.bin").unlink()
    assert not open_model(str(folder), weights=False).has_weights


def test_an_adapter_and_tensors_that_are_not_loaded_are_named(variant, caplog):
    folder = variant("llama", adding("v_head.weight"))
    (folder / "adapter_config.json").write_text("{}")
    open_model(str(folder), weights=False)
    assert "PEFT adapter (adapter_config.json), which is not applied" in caplog.text
    assert "v_head.weight" in caplog.text
    (folder / "config.json").unlink()
    with pytest.raises(InputError, match="is a PEFT adapter, not a model"):
        open_model(str(folder), weights=False)


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": ..., "rope_theta": 1e6, "rope_scaling": {"type": "yarn", **YARN}},
        {"rope_parameters": PLAIN | {"rope_type": "yarn", **YARN}},
        {"rope_parameters": PLAIN | {"rope_type": "yarn", **YARN}, "max_position_embeddings": 8192},
        {"rope_parameters": PLAIN, "rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", **YARN}},
    ],
)
def test_yarn_stretches_the_context_and_keeps_theta(variant, fields):
    model = open_model(str(variant("qwen3", **fields))).architecture
    assert (model.max_positions, model.ropes[0].theta) == (4 * 2048, 1e6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_parameters": PLAIN, "rope_scaling": {"type": "yarn", **YARN}}, "would lose {'rope_theta': 1000000"),
        ({"rope_parameters": PLAIN | {"type": "yarn", **YARN}}, "type 'yarn', but rope_type 'default'"),
        ({"is_causal": False}, "is_causal is off"),
    ],
)
def test_fields_that_would_give_another_model_are_refused(variant, fields, message):
    with pytest.raises(InputError, match=message):
        open_model(str(variant("qwen3", **fields)), weights=False)


def test_a_rope_factor_with_no_type_has_no_effect_and_is_named(variant, caplog):
    assert_logprobs_match_transformers(str(variant("qwen3", rope_parameters=..., rope_theta=1e6, rope_scaling=YARN)))
    assert "rope's factor has no effect" in caplog.text


def test_a_vllm_server_is_spared_names_that_it_cannot_load_and_may_use_yarns_context(variant, tiny_model):
    unusual = variant("qwen3", renamed(EMBEDDING, HEAD), rope_parameters=PLAIN | {"rope_type": "yarn", **YARN})
    for folder, expected in ((str(unusual), True), (tiny_model("qwen3"), False)):
        spec = ServerSpec(
            VllmConfig(executable=sys.executable), folder, torch.float32, 99, (), source=open_model(folder)
        )
        assert ("--load-format=dummy" in spec.command(0)) == expected
        assert ("VLLM_ALLOW_LONG_MAX_MODEL_LEN" in spec.environment()) == expected


def test_an_export_carries_all_that_the_tokenizer_may_be_loaded_from(variant, tmp_path):
    folder, export = variant("llama"), tmp_path / "export"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("with tools")
    names = {"tekken.json", "tiktoken.model", "qwen.tiktoken", "tokenizer.model.v3", "tokenization_own.py"}
    for name in names | {"training_args.bin"}:
        (folder / name).touch()
    write_description(folder, export, torch.float32)
    left_out = {path.name for path in folder.iterdir()} - {path.name for path in export.iterdir()}
    assert left_out == {"model.safetensors", "training_args.bin"}
    assert transformers.AutoTokenizer.from_pretrained(export).chat_template["tool_use"] == "with tools"

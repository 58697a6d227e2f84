"""PEFT's adapters go in and come out, and what we cannot honour is refused by name."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megatron_grpo.errors import InputError
from megatron_grpo.models.storage.lineage import Lineage
from megatron_grpo.sync.adapter import write_adapter
from megatron_grpo.sync.folder import read_as_stored, read_buckets, write_description, write_safetensors
from megatron_grpo.verify.shrinking import random_adapter
from tests.support import oracle
from tests.support.adapters import EXPERTS, WEIGHTS, adapter_for, changed, load, logit_gap, opened, with_tower
from tests.support.tiny import FAMILY_SIZES, GEMMA4_EXPERTS, GEMMA4_SMALL, TOWERS


def written(source, folder):
    """The adapter's folder, and the merged model."""
    write_adapter(
        source.adapter, source.read, str(source.folder), Lineage.of(source), source.folder, folder / "adapter"
    )
    write_description(source.folder, folder / "model", torch.float32)
    trained = read_buckets(source, torch.float32, torch.device("cpu"), 50_000)
    write_safetensors([*trained, *read_as_stored(source.weights.carried, 1 << 20)], folder / "model")
    return folder / "adapter", oracle.load(folder / "model")


@pytest.mark.parametrize("family", [*FAMILY_SIZES, *TOWERS])
def test_peft_computes_the_merged_model_from_our_adapter(tiny_model, tmp_path, family):
    changes = GEMMA4_SMALL | GEMMA4_EXPERTS if family == "gemma4" else {}
    source = opened(model := tiny_model(family, **changes), rank=2, alpha=3)
    source = replace(source, adapter=random_adapter(source.adapter, source.architecture))
    adapter, merged = written(source, tmp_path)
    assert any("experts" in key for key in source.adapter.sizes) == bool(source.architecture.experts)
    assert logit_gap(oracle.load(model), merged) > 0.1
    for builder in {None, with_tower(model)}:
        assert logit_gap(load(model, adapter, builder), merged) < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {
                "rank_pattern": {"^model.layers.0.self_attn.q_proj": 1, "q_proj": 6},
                "alpha_pattern": {"[gu].*_proj": 0.5},
            },
        ),
        ("llama", {"use_rslora": True, "target_modules": r".*\.[13]\.mlp\.down_proj", "lora_dropout": 0.1}),
        ("gemma3", {}),
        ("qwen3_5", {}),
        ("qwen3_moe", {}),
        ("glm4_moe", {"target_modules": ["q_proj", "down_proj"]}),
        ("glm4_moe", {"target_modules": ["shared_experts.gate_proj", "shared_experts.up_proj"]}),
        (
            "gpt_oss",
            {"target_modules": [], "target_parameters": ["1." + EXPERTS[0], "2." + EXPERTS[1], "router.weight"]},
        ),
    ],
)
def test_pefts_adapter_goes_in_and_comes_out(tiny_model, tmp_path, caplog, family, options):
    original = load(model := tiny_model(family), path := adapter_for(model, **options))
    adapter, merged = written(opened(model, path=path), tmp_path)
    assert logit_gap(original, oracle.load(model)) > 0.01
    assert logit_gap(original, merged) < 1e-4
    assert logit_gap(original, load(model, adapter)) < 1e-9
    assert ("lora_dropout is ignored" in caplog.text) == ("lora_dropout" in options)


def for_each_expert(tensors):
    """As PEFT wrote them under transformers 4."""
    draw = torch.Generator().manual_seed(0)
    for layer, expert, name in ((i, e, n) for i in range(4) for e in range(4) for n in ("gate", "up", "down")):
        module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}_proj"
        inputs, outputs = (16, 32) if name == "down" else (32, 16)
        for letter, shape in (("A", (3, inputs)), ("B", (outputs, 3))):
            tensors[f"{module}.lora_{letter}.weight"] = 0.2 * torch.randn(shape, generator=draw)
    return tensors


@pytest.mark.parametrize("rslora", [False, True])
def test_an_adapter_with_a_pair_for_each_expert(tiny_model, tmp_path, rslora):
    model = tiny_model("qwen3_moe")
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    start = adapter_for(model, target_modules=["q_proj"])
    path = changed(start, tmp_path / "old", for_each_expert, target_modules=targets, use_rslora=rslora)
    adapter, merged = written(opened(model, path=path), tmp_path)
    before, after, factors = (
        oracle.hub_tensors(oracle.load(model)),
        oracle.hub_tensors(merged),
        load_file(Path(path, WEIGHTS)),
    )
    for name in (name for name in before if ".experts." in name):
        a, b = (factors[f"base_model.model.{name.removesuffix('.weight')}.lora_{letter}.weight"] for letter in "AB")
        torch.testing.assert_close((after[name] - before[name]).float(), 5 / (3**0.5 if rslora else 3) * b @ a)
    assert logit_gap(load(model, adapter), merged) < 1e-4
    if not rslora:  # with it, PEFT's conversion of such a file changes the scale
        assert logit_gap(load(model, path), merged) < 1e-4


def transposed(tensors):
    """The same change, with the experts' outputs taken for their inputs."""
    for name in [name for name in tensors if ".experts." in name and ".lora_A." in name]:
        a, b = tensors[name].unflatten(0, (4, -1)), tensors[other := name.replace("_A", "_B")].unflatten(1, (-1, 4))
        tensors[name], tensors[other] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    return tensors


@pytest.mark.parametrize(
    ("family", "transposing"), [("qwen3_moe", {None, "0.18.0", "0.18.1", "0.19.0"}), ("gpt_oss", {"0.19.0"})]
)
def test_experts_are_read_as_the_version_of_peft_that_saved_them_meant(tiny_model, tmp_path, family, transposing):
    # The gate and up of these experts make a square matrix, and their down does not.
    model = tiny_model(family, **{"moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": 16})
    for targets in (EXPERTS[:1], EXPERTS):
        start = adapter_for(model, target_modules=[], target_parameters=targets)
        meant = opened(model, path=start).adapter
        for version in (None, "0.18.0", "0.18.1", "0.19.0", "0.19.1", "0.20.1.dev0@abc"):
            change = transposed if version in transposing else dict
            path = changed(start, tmp_path / f"{len(targets)}-{version}", change, peft_version=version)
            adapter = opened(model, path=path).adapter
            assert all(torch.equal(adapter.initial(name), meant.initial(name)) for name in meant.shapes), version
    square = adapter_for(model, target_modules=[], target_parameters=EXPERTS[:1])
    with pytest.raises(InputError, match="peft_version does not tell which way round"):
        opened(model, path=changed(square, tmp_path / "unreleased", peft_version="0.18.2.dev0@abc"))


Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


def adding(*names):
    return lambda tensors: tensors | {f"base_model.model.{name}": torch.ones(3, 3) for name in names}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "not use_dora=True"),
        ({"modules_to_save": ["lm_head"], "lora_bias": True}, r"lora_bias=True, modules_to_save=\['lm_head'\]"),
        ({"a_later_variant": {"size": 2}}, "a_later_variant"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"bias": "all"}, "not bias='all'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern.*regular expression"),
        ({"r": 4}, r"has shape \(3, 32\).*imply \(4, 32\)"),
        ({"tensors": adding("lm_head.lora_A.weight", "lm_head.lora_B.weight")}, "it adapts lm_head"),
        ({"tensors": adding("model.embed_tokens.lora_embedding_A")}, "lora_embedding_A is not the A or B"),
        ({"tensors": adding(*(f"model.layers.9.mlp.gate.lora_{x}.weight" for x in "AB"))}, "it adapts model.layers.9"),
        ({"tensors": adding(*(f"model.visual.0.qkv.lora_{x}.weight" for x in "AB"))}, "it adapts model.visual"),
        ({"tensors": lambda tensors: {Q + "A.weight": tensors[Q + "A.weight"]}}, "only one of lora_A and lora_B"),
        ({"tensors": lambda tensors: {name: each * torch.nan for name, each in tensors.items()}}, "not hold finite"),
        ({"tensors": lambda tensors: {}}, "adapts nothing"),
        (
            {"tensors": lambda tensors: {k: v for k, v in for_each_expert(tensors).items() if ".2.up" not in k}},
            "each of the layer's 4 experts",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny_model, tmp_path, changes, message):
    model = tiny_model("qwen3_moe")
    with pytest.raises(InputError, match=message):
        opened(model, path=changed(adapter_for(model, target_modules=["q_proj"]), tmp_path / "adapter", **changes))


def test_another_tools_notes_are_no_variant(tiny_model, tmp_path):
    notes = {"unsloth_training_method": "lora", "init_lora_weights": "Gaussian", "a_later_variant": None}
    path = changed(start := adapter_for(model := tiny_model()), tmp_path / "adapter", **notes)
    assert opened(model, path=path).adapter.sizes == opened(model, path=start).adapter.sizes


def test_mistakes_in_the_section(tiny_model):
    model = tiny_model("qwen3_moe")
    for lora, message in [
        ({"alpha": 8}, "need rank"),
        ({"rank": 2, "targets": ["qproj"]}, "'qproj' is none of .* did you mean q_proj"),
        ({"rank": 2, "targets": ["lm_head"]}, "'lm_head' is none of"),
        ({"rank": 2, "targets": ["up_proj"]}, "one projection"),
        ({"rank": 2, "path": adapter_for(model)}, r"its own rank \(3\).*leave out lora.rank"),
        ({"path": model}, "is not a PEFT adapter"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(model, **lora)
    with pytest.raises(InputError, match=r"give it as lora\.path"):
        opened(adapter_for(model), rank=2)


def test_targets_are_the_ends_of_names(tiny_model):
    def adapted(*targets):
        return list(opened(tiny_model("glm4_moe"), rank=2, targets=list(targets)).adapter.sizes)

    assert adapted("layers.2.self_attn.v_proj", "0.mlp.down_proj") == [
        "layers.0.mlp.down_proj",
        "layers.2.self_attn.v_proj",
    ]
    assert "layers.1.mlp.experts.gate_up_proj" in adapted("gate_proj", "up_proj")
    assert set(adapted("all-linear", "gate")) - set(adapted("all-linear")) == {
        f"layers.{i}.mlp.gate" for i in (1, 2, 3)
    }

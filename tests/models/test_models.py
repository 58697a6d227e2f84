import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from tests.support import oracle
from tests.support.embedded import assert_logprobs_match_transformers
from tests.support.layouts import assert_matches
from tests.support.recorded import replay_config
from tests.support.sweep import swept_after

LLAMA3 = {"factor": 32.0, "low_freq_factor": 2.0, "high_freq_factor": 8.0, "original_max_position_embeddings": 64}


@pytest.fixture
def edited(tiny_model, tmp_path):
    def edit(family="llama", **changes):
        shutil.copytree(tiny_model(family), tmp_path, dirs_exist_ok=True)
        config = json.loads((tmp_path / "config.json").read_text()) | changes
        (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return str(tmp_path)

    return edit


@pytest.mark.parametrize(
    "changes",
    swept_after(
        1,
        [
            {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
            {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
            {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "rope_theta": 500.0,
                    "factor": 4.0,
                    "original_max_position_embeddings": 512,
                }
            },
        ],
    ),
    ids=["llama3-old", "llama3-new", "linear-old", "yarn"],
)
def test_rope_scaling_matches_transformers(edited, changes):
    folder = edited(**changes)
    frequencies = open_model(folder).architecture.ropes[0].frequencies
    assert frequencies == pytest.approx(oracle.load(folder).model.rotary_emb.inv_freq.tolist())
    assert frequencies[-1] < 0.5 * 500 ** (-6 / 8)
    assert_logprobs_match_transformers(folder)
    assert_matches([replay_config(folder)])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "'dynamic' is not supp",
        ),
        ("llama", {"model_type": "gpt2"}, "'gpt2' is not supported; these are: deepseek_v3, .*llama, .*mistral"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("llama", {"tie_word_embeddings": False}, "lack lm_head.weight"),
        ("llama", {"vocab_size": 300}, r"shape \(261, 32\), but config.json implies \(300, 32\)"),
        ("llama", {"num_hidden_layers": 3}, r"model.layers.3\..* is no part of the model"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, r"layers\.0\.mlp\.experts.* is no part of the model"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok must be from 1 to 4"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be at least 1"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0 is not supported"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not supported"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention True is not supported"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all' is not supported"),
        ("gemma4_text", {"final_logit_softcapping": 0.0}, "final_logit_softcapping must be a number above 0"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "must leave a layer of each type with keys of its own"),
        ("gemma4_text", {"enable_moe_block": True}, "needs num_experts and moe_intermediate_size"),
        (
            "gemma4_text",
            {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 200},
            r"vocab_size_per_layer_input \(200\) must be at least vocab_size",
        ),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq 2 is not supported"),
        ("glm4_moe", {"n_group": 3}, "n_group must divide n_routed_experts"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate False is not supported"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention layers are not supported"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"] * 2}, "Mamba layers are not supported"),
        ("granitemoehybrid", {"layer_types": ...}, "Mamba layers are not supported"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts is 4"),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, "position_embedding_type 'nope'"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be a number above 0"),
    ],
)
def test_what_cannot_be_trained_exactly_is_refused_by_name(edited, family, changes, message):
    with pytest.raises(InputError, match=message):
        open_model(edited(family, **changes))


def test_longrope_is_trained_as_far_as_its_short_factors_hold(edited):
    factors = {"short_factor": [1.5, 3.0], "long_factor": [4.0, 9.0]}
    rope = {"rope_parameters": ..., "rope_theta": 100.0, "rope_scaling": {"type": "longrope", **factors}}
    folder = edited("phi3", original_max_position_embeddings=128, **rope)
    assert_logprobs_match_transformers(folder)
    assert_matches([replay_config(folder)])
    open_model(folder).architecture.check_length(128, "it")
    with pytest.raises(InputError, match=r"over original_max_position_embeddings \(128\). Beyond that, longrope"):
        open_model(folder).architecture.check_length(129, "it")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 2, "head_dim": 8}),
        (
            "phi3",
            {
                "rope_parameters": ...,
                "rope_scaling": {
                    "type": "su",
                    "original_max_position_embeddings": 4096,
                    "short_factor": [1, 2],
                    "long_factor": [3, 4],
                },
            },
        ),
    ],
)
def test_a_config_that_transformers_respells_opens_again(edited, tmp_path_factory, family, changes):
    folder, copy = edited(family, **changes), tmp_path_factory.mktemp("copy")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(copy)
    assert open_model(str(copy), weights=False).architecture == open_model(folder).architecture


def test_a_window_that_the_family_ignores_is_ignored(edited):
    assert_logprobs_match_transformers(edited("qwen2", sliding_window=4, use_sliding_window=False))
    assert_logprobs_match_transformers(edited("llama", sliding_window=4))


def test_a_stored_copy_of_a_tied_embedding_stays_tied(edited):
    path = Path(edited()) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, path)
    assert open_model(str(path.parent)).architecture.tied


def test_broken_folders_are_named(edited, tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        open_model(str(tmp_path / "absent"))
    weights = Path(edited()) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(InputError, match="cannot read the weights"):
        open_model(str(tmp_path))
    weights.unlink()
    with pytest.raises(InputError, match="only safetensors are read"):
        open_model(str(tmp_path))

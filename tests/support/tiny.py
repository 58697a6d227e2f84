"""Tiny random models, saved as Hugging Face folders."""

import copy
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
EOS = 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SIZES = {
    "vocab_size": 261,  # 256 bytes, 3 special tokens and 2 ids beyond the tokenizer; no TP size divides it
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.7,
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}  # shorter than most rows
DELTA_NETS = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
}
WIDE_HEADS = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}  # narrower ones magnify bfloat16's rounding
GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 512}
# Gemma 4's other two shapes. In the first, layers 3 and 4 borrow the keys of layer 1, and layer 5 those of layer 2.
GEMMA4_SMALL = {
    "num_hidden_layers": 6,
    "layer_types": ("sliding_attention", "sliding_attention", "full_attention") * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 270,
    "attention_k_eq_v": False,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
FAMILY_SIZES = {
    "deepseek_v3": {
        **GROUPED_EXPERTS,
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 20,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "gemma3_text": {
        **WINDOWS,
        "head_dim": 16,
        "query_pre_attn_scalar": 20,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "gemma4_text": {
        **WINDOWS,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 2.0,
        "hidden_size_per_layer_input": 0,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "glm4_moe": GROUPED_EXPERTS | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2},
    "gpt_oss": {
        **WINDOWS,
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,
        "rope_parameters": YARN | {"truncate": False},
    },
    "phi3": {"sliding_window": 9, "partial_rotary_factor": 0.5},
    "qwen3_5_moe_text": {
        **DELTA_NETS,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 24,
    },
    "qwen3_5_text": DELTA_NETS | {"tie_word_embeddings": True},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": {
        **MULTIPLIERS,
        "layer_types": ["attention"] * SIZES["num_hidden_layers"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 40,
        "mamba_n_heads": 4,
        "tie_word_embeddings": True,
    },
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {"head_dim": 16},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {
        "head_dim": 8,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    },
}


# As the hub has them, with a vision tower.
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
QWEN_VISION = VISION_SIZES | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
TOWERS = {
    "gemma3": VISION_SIZES | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64},
    "gemma4": VISION_SIZES | {"num_hidden_layers": 1, "position_embedding_size": 16, "use_clipped_linears": True},
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
}


def save_tiny_model(folder, family="llama", seed=0, **config_overrides) -> Path:
    fields = copy.deepcopy(SIZES | FAMILY_SIZES[f"{family}_text" if family in TOWERS else family] | config_overrides)
    fields |= {
        key: list(value) for key, value in fields.items() if isinstance(value, tuple)
    }  # the cache takes no lists
    builder = transformers.AutoModelForCausalLM
    if family in TOWERS:
        tying = {key: value for key, value in fields.items() if key == "tie_word_embeddings"}
        fields |= {"pad_token_id": 0} if family == "gemma4" else {}  # it does not run without one
        fields = {"text_config": fields, "vision_config": TOWERS[family], **tying}
        builder = transformers.AutoModelForImageTextToText
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = builder.from_config(transformers.AutoConfig.for_model(family, **fields))
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # a state that decayed as fast as a new model's would hide a wrong one
                tensor.fill_(-4)
            if tensor.ndim == 1 or name.endswith("bias"):  # norms of 1 and biases of 0 would hide a mix-up
                tensor += 0.2 * torch.randn_like(tensor)
            if "gemma4" in family and "q_norm" in name:  # nothing else scales its scores
                tensor *= 0.3
            if family == "gemma4" and "embed_tokens" in name:  # the pad id's row starts as 0
                tensor[0].normal_(0, SIZES["initializer_range"])
            if name.endswith(("_min", "_max")):  # the bounds in Gemma 4's tower start infinite
                tensor.clamp_(-3, 3)
            if family == "gpt_oss" and name.endswith("gate_up_proj"):  # so that some activations are clamped
                tensor *= 4
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def tiny_tokenizer():
    vocabulary = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, bos, eos = SPECIAL_TOKENS
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=CHAT_TEMPLATE
    )

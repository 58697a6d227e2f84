"""Large models as their config.json alone, and the recipes that fit them on one GPU."""

from pathlib import Path

import transformers

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
_QWEN3 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_SHAPES = {
    "Qwen/Qwen3-8B": ("qwen3", {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}),
    "Qwen/Qwen3-32B": (
        "qwen3",
        {"num_hidden_layers": 64, "hidden_size": 5120, "num_attention_heads": 64, "intermediate_size": 25600},
    ),
    "openai/gpt-oss-120b": ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}),  # the class's defaults
}
# Each recipe for one GPU, with the GiB of its card and the completion that it is meant for.
ONE_GPU_RECIPES = {
    "qwen3_8b_256k_1gpu": (79.0, 256_000),
    "gpt_oss_120b_1gpu": (79.0, 16_000),
    "qwen3_32b_nf4_1gpu": (31.0, 8_000),
}


def write_config_json(name: str, folder: Path) -> str:
    family, sizes = _SHAPES[name]
    transformers.AutoConfig.for_model(family, **(_QWEN3 if family == "qwen3" else {}), **sizes).save_pretrained(folder)
    return str(folder)

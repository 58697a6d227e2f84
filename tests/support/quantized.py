"""Quantized folders, each with a twin that holds the values which the real libraries dequantize from it."""

import functools
import re
import shutil
from pathlib import Path

import torch
import transformers

from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from tests.support.hub_folders import gpt_oss_in_mxfp4, kimi_in_fp8, rewritten

bitsandbytes = import_bitsandbytes()  # before transformers does, so that nothing asks the hub

_NO_PRODUCT = re.compile(r"embed_tokens|lm_head|conv1d|bias|router|mlp\.gate\.|visual|vision|multi_modal")


def through_nf4(tensor):
    return bitsandbytes.dequantize_4bit(*bitsandbytes.quantize_4bit(tensor, quant_type="nf4"))


@functools.cache
def nf4_twin(model):
    def change(tensors):
        matrices = {name for name, each in tensors.items() if each.ndim > 1 and not _NO_PRODUCT.search(name)}
        return tensors | {name: through_nf4(tensors[name]) for name in matrices}

    return rewritten(model, Path(f"{model}-nf4-twin"), change)


def load_in_4bit(model, builder=None, **settings):
    """In training mode, as bitsandbytes otherwise takes a product in bfloat16 on some CPUs."""
    options = {"dtype": torch.float32, "device_map": "cpu", "experts_implementation": "eager"}
    if settings:
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    return (builder or transformers.AutoModelForCausalLM).from_pretrained(model, **options).train()


@functools.cache
def saved_in_4bit(model, kind="nf4", nested=False, storage="uint8", skipped=None):
    """Returns a folder that transformers has saved in bitsandbytes' format, and its twin."""
    folder = Path(f"{model}-{kind}-{nested}-{storage}-{abs(hash(skipped))}")
    loaded = load_in_4bit(
        model,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
        llm_int8_skip_modules=skipped and list(skipped),
    )
    shutil.copytree(model, folder)
    loaded.save_pretrained(folder)
    values = {
        name: bitsandbytes.dequantize_4bit(each.data, each.quant_state)
        for name, each in loaded.named_parameters()
        if getattr(each, "quant_state", None)
    }
    return str(folder), rewritten(model, Path(f"{folder}-twin"), lambda tensors: tensors | values)


@functools.cache
def in_fp8(model):
    return kimi_in_fp8(model, Path(f"{model}-fp8"))


@functools.cache
def in_mxfp4(model):
    return gpt_oss_in_mxfp4(model, Path(f"{model}-mxfp4"))


def stored_cases(tiny_model):
    """A folder of each stored format, with its twin. Ranks' shares begin inside the blocks of each."""
    return [
        in_mxfp4(tiny_model("gpt_oss", intermediate_size=32)),
        in_fp8(tiny_model("deepseek_v3")),
        # Its k_proj is plain, in one parameter with the quantized q_proj and v_proj.
        saved_in_4bit(tiny_model("qwen2"), nested=True, skipped=("lm_head", "model.layers.1.self_attn.k_proj")),
    ]

"""Tiny folders with the quirks of the published ones."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BLOCK = (8, 12)  # of FP8 scales; some sizes are no multiple of it


def rewritten(source, folder, change_tensors=dict, **fields):
    shutil.copytree(source, folder)
    tensors = change_tensors(load_file(folder / "model.safetensors"))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def qwen3_5(source, folder):
    """With experts in two tensors for each layer, multi-token prediction, and a processor."""

    def change(tensors):
        for prefix in {name.partition(".experts.")[0] for name in tensors if ".experts.0." in name}:
            count = len(tensors[f"{prefix}.gate.weight"])
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}.experts.{e}.{part}_proj.weight") for e in range(count)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{prefix}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.experts.down_proj": down}
        return tensors | {"mtp.fc.weight": torch.rand(32, 64).bfloat16(), "mtp.norm.weight": torch.rand(32)}

    path = rewritten(source, folder, change)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 4}')
    return path


def gemma4(source, folder):
    """With a part for audio, unread weights for the keys that its last layer borrows, and `global_head_dim`."""
    last = "model.language_model.layers.5.self_attn"
    unread = {f"{last}.k_proj.weight": (32, 32), f"{last}.k_norm.weight": (16,), "model.audio_tower.input_max": ()}
    text = json.loads(Path(source, "config.json").read_text())["text_config"]
    text["global_head_dim"] = text.pop("per_layer_config")["5"]["head_dim"]
    extra = {name: torch.rand(shape) for name, shape in unread.items()}
    return rewritten(source, folder, lambda tensors: tensors | extra, text_config=text)


def kimi_in_fp8(source, folder):
    """From a `deepseek_v3` folder. Returns it, and one with the same values that transformers loads."""
    plain = {}

    def quantize(tensors):
        tensors["model.layers.4.eh_proj.weight"] = torch.randn(32, 64)  # it predicts a further token
        for name in [name for name in tensors if "_proj" in name and tensors[name].ndim == 2]:
            values, scales, plain[name] = _in_fp8_blocks(tensors[name])
            tensors |= {name: values, f"{name}_scale_inv": scales}
        return tensors

    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    fields = {"model_type": "kimi_k2", "auto_map": code, "quantization_config": quantization}
    path = rewritten(source, folder, quantize, num_nextn_predict_layers=1, **fields)
    (folder / "configuration_deepseek.py").write_text("raise SystemExit('the code of the folder ran')")
    twin = rewritten(source, folder.with_suffix(".plain"), lambda tensors: tensors | plain, num_nextn_predict_layers=1)
    return path, twin


def gpt_oss_in_mxfp4(source, folder):
    """Returns it, and one with the values that transformers unpacks from it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, generator = {}, torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
            blocks, scales = torch.randint(256, (*shape, 16), **options), torch.randint(121, 125, shape, **options)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            plain[name] = convert_moe_packed_tensors(blocks, scales).float()
        return tensors

    path = rewritten(source, folder, quantize, quantization_config={"quant_method": "mxfp4"})
    return path, rewritten(source, folder.with_suffix(".plain"), lambda tensors: tensors | plain)


def _in_fp8_blocks(matrix):
    values, restored = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), torch.empty_like(matrix)
    scales = torch.empty(-(-len(matrix) // BLOCK[0]), -(-matrix.shape[1] // BLOCK[1]))
    for row in range(len(scales)):
        for column in range(scales.shape[1]):
            at = tuple(
                slice(index * size, (index + 1) * size) for index, size in zip((row, column), BLOCK, strict=True)
            )
            scales[row, column] = scale = matrix[at].abs().max() / 448
            values[at] = (matrix[at] / scale).to(values.dtype)
            restored[at] = values[at].float() * scale
    return values, scales, restored

"""A shrunken model in the format of a quantized checkpoint, and the check of a quantized base."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from megatron_grpo.backend.policy import Policy
from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from megatron_grpo.models import ModelSource, open_model
from megatron_grpo.models.quantization import stored_quantization
from megatron_grpo.models.storage.files import read_json
from megatron_grpo.models.storage.tensor_files import save_tensors
from megatron_grpo.verify.findings import Finding, relative_error, worst_of

_FP8_BLOCK = (24, 16)  # small, so that a shrunken matrix has several, and ranks' shares begin inside them
_MXFP4_SIZE = 3.0  # the root mean square of its codes' values, roughly

Tensors = dict[str, torch.Tensor]


def store_as(real: ModelSource, folder: Path) -> None:
    """Rewrite the shrunken model in `folder`, with those kinds of tensors quantized that the `real` one has so."""
    if not (stored := stored_quantization(real)):
        return
    shrunken, settings = open_model(str(folder), audit=False), dict(real.quantization_config or {})
    kinds, tensors = set(map(_kind_of, stored.tensors)), Tensors()
    for name in shrunken.files:
        tensor = shrunken.read(name).clone()
        if _kind_of(name) not in kinds:
            tensors[name] = tensor
        elif stored.format.name == "mxfp4":
            tensors |= _in_mxfp4(name, tensor)
        elif settings.get("quant_method") == "fp8":
            tensors |= _in_fp8(name, tensor)
            settings["weight_block_size"] = _FP8_BLOCK
        else:
            tensors |= _in_four_bits(name, tensor, stored.format.name, settings)
    save_tensors(tensors, draft := folder / "quantized.safetensors")
    draft.replace(folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(read_json(folder / "config.json") | {"quantization_config": settings})
    )


def check_quantized_base(policy: Policy, source: ModelSource, bucket_bytes: int) -> list[Finding]:
    """Compare what the ranks' kernels make of their shares with whole tensors, dequantized in another way."""
    if not (quantization := source.architecture.quantization):
        return []
    errors = dict.fromkeys(sorted(quantization.tensors), math.inf)
    for bucket in policy.weights([0], bucket_bytes, form="base"):
        for name, tensor in bucket.tensors().items():
            if name in errors:
                errors[name] = relative_error(tensor, source.read(name).to(tensor.dtype))
    finding = worst_of("quantized base", errors, 0.0)
    return [replace(finding, note=f"{quantization.format.name}; {finding.note}")] if policy.ranks.is_first else []


def _kind_of(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _in_fp8(name: str, tensor: torch.Tensor) -> Tensors:
    (height, width), (rows, columns) = tensor.shape[-2:], _FP8_BLOCK
    peaks = F.max_pool2d(tensor.float().abs()[None], _FP8_BLOCK, ceil_mode=True)[0]
    scales = peaks / torch.finfo(torch.float8_e4m3fn).max
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :width]
    return {name: (tensor / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def _in_mxfp4(name: str, tensor: torch.Tensor) -> Tensors:
    """Draw the codes anew, as the tensor is random anyway."""
    experts, inputs, outputs = tensor.shape
    generator = torch.Generator().manual_seed(int(tensor.flatten()[0].float().view(torch.int32)))
    shape, exponent = (experts, outputs, inputs // 32), 127 + round(math.log2(inputs**-0.5 / _MXFP4_SIZE))
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator),
        f"{name}_scales": torch.randint(exponent - 1, exponent + 1, shape, dtype=torch.uint8, generator=generator),
    }


def _in_four_bits(name: str, tensor: torch.Tensor, kind: str, settings: Mapping[str, Any]) -> Tensors:
    is_nested = bool(settings.get("bnb_4bit_use_double_quant"))
    codes, state = import_bitsandbytes().quantize_4bit(tensor, quant_type=kind, compress_statistics=is_nested)
    return {name: codes} | {f"{name}.{key}": each.clone() for key, each in state.as_dict(packed=True).items()}

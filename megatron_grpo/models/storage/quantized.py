"""Read boxes of quantized tensors, as float32. Only the stored values and scales of that box are touched."""

from dataclasses import dataclass
from typing import Any

import torch

from megatron_grpo.errors import InputError
from megatron_grpo.models.storage.tensor_files import Region, StoredTensor

_FP4 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
_FP4 = torch.cat([_FP4, -_FP4])  # by their four bits
_FP4_GROUP = 32  # values that share a scale
_EXPONENT_BIAS = 127


@dataclass(frozen=True, kw_only=True)
class Fp8Blocks(StoredTensor):
    """An FP8 matrix with a scale for each block. The last blocks may be smaller."""

    scales: StoredTensor
    block: tuple[int, int]

    def _read_box(self, box: Region) -> torch.Tensor:
        blocks = tuple(slice(at.start // n, -(-at.stop // n)) for at, n in zip(box[-2:], self.block, strict=True))
        scales = self.scales.read((*box[:-2], *blocks)).float()
        for dim in (-2, -1):
            places = torch.arange(box[dim].start, box[dim].stop) // self.block[dim] - blocks[dim].start
            scales = scales.index_select(dim, places)
        return super()._read_box(box).float().mul_(scales)


@dataclass(frozen=True, kw_only=True)
class Mxfp4(StoredTensor):
    """[experts, inputs, outputs], stored as [experts, outputs, groups of inputs, bytes]. A group has an exponent."""

    scales: StoredTensor

    def _read_box(self, box: Region) -> torch.Tensor:
        experts, inputs, outputs = box
        groups = slice(inputs.start // _FP4_GROUP, -(-inputs.stop // _FP4_GROUP))
        first = inputs.start - groups.start * _FP4_GROUP
        result = torch.empty([at.stop - at.start for at in box])
        for expert, matrix in enumerate(result, experts.start):  # one by one, as unpacking takes much memory
            stored = (slice(expert, expert + 1), outputs, groups)
            pairs, exponents = super()._read_box(stored)[0].int(), self.scales.read(stored)[0].int()
            values = _FP4[torch.stack([pairs & 15, pairs >> 4], 3).flatten(2)]
            matrix.copy_(values.ldexp(exponents[..., None] - _EXPONENT_BIAS).flatten(1)[:, first:][:, : len(matrix)].T)
        return result


def check_quantization(settings: dict[str, Any] | None) -> None:
    if not settings or (method := settings.get("quant_method")) == "mxfp4":
        return
    if method != "fp8":
        raise InputError(
            f"quantization_config: quant_method {method!r} is not supported; only fp8 and mxfp4 are. "
            "Train from the unquantized model"
        )
    match block := settings.get("weight_block_size"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return
    raise InputError(f"quantization_config: fp8 needs a weight_block_size such as [128, 128], not {block}")


def with_scales(entries: dict[str, StoredTensor], settings: dict[str, Any] | None) -> dict[str, StoredTensor]:
    """Join each quantized tensor and its scales into one entry, which counts as bfloat16."""
    if not settings:
        return entries
    joined = dict(entries)
    for key, entry in entries.items():
        if settings["quant_method"] == "mxfp4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            joined[name] = _mxfp4(joined.pop(key), _take_scales(joined, f"{name}_scales", entry, "MXFP4"))
        elif settings["quant_method"] == "fp8" and entry.dtype.startswith("F8") and "_scale_inv" not in key:
            scales = _take_scales(joined, f"{key}_scale_inv", entry, "FP8")
            joined[key] = _fp8(entry, scales, *settings["weight_block_size"])
    return joined


def _take_scales(entries: dict[str, StoredTensor], key: str, values: StoredTensor, kind: str) -> StoredTensor:
    if key not in entries:
        raise InputError(f"{values.path}: {values.key} is in {kind}, but its scales, {key}, are missing")
    return entries.pop(key)


def _fp8(values: StoredTensor, scales: StoredTensor, rows: int, columns: int) -> StoredTensor:
    if not scales.is_float:
        raise InputError(f"{scales.path}: {scales.key} holds integers ({scales.dtype}), which is not supported")
    if len(values.shape) < 2:
        raise InputError(f"{values.path}: {values.key} is in FP8, but is no matrix")
    *stack, height, width = values.shape
    scales.require_shape((*stack, -(-height // rows), -(-width // columns)))
    return Fp8Blocks(values.path, values.key, values.shape, "BF16", scales=scales, block=(rows, columns))


def _mxfp4(values: StoredTensor, scales: StoredTensor) -> StoredTensor:
    if {values.dtype, scales.dtype} != {"U8"}:
        raise InputError(f"{values.path}: {values.key} and its scales must hold bytes (U8)")
    if len(scales.shape) != 3 or values.shape != (*scales.shape, _FP4_GROUP // 2):
        raise InputError(f"{values.path}: {values.key} has shape {values.shape}, and its scales have {scales.shape}")
    experts, outputs, groups = scales.shape
    return Mxfp4(values.path, values.key, (experts, groups * _FP4_GROUP, outputs), "BF16", scales=scales)

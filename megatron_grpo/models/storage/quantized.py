"""Read parts of quantized tensors, as float32 or as they are stored, without reading the rest."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.layers.packed import WIDEST_GROUP, Format, FormatName, Packed
from megatron_grpo.models.storage.bitsandbytes_files import STATE_KEY, with_four_bit_states
from megatron_grpo.models.storage.four_bits import NF4
from megatron_grpo.models.storage.tensor_files import Region, StoredTensor

_FP4_GROUP = 32  # values that share a scale
_MXFP4 = Format("mxfp4", _FP4_GROUP)
_FP8_NAMES: dict[str, FormatName] = {"F8_E4M3": "fp8", "F8_E5M2": "fp8_e5m2"}
_EXPONENT_BIAS = 127


@dataclass(frozen=True, kw_only=True)
class Fp8Blocks(StoredTensor):
    """An FP8 matrix with a scale for each block. The last blocks may be smaller."""

    scales: StoredTensor
    block: tuple[int, int]
    kind: FormatName

    @property
    def format(self) -> Format:
        return Format(self.kind, self.block[1])

    def packed_rows(self, matrix: int, rows: slice) -> Packed:
        stack, width = (slice(matrix, matrix + 1),) * (len(self.shape) - 2), self.shape[-1]
        codes = super()._read_box((*stack, rows, slice(0, width))).view(torch.uint8).view(1, -1, width)
        of_rows = torch.arange(rows.start, rows.stop) // self.block[0]
        of_groups = torch.arange(0, width, math.gcd(self.block[1], WIDEST_GROUP, width)) // self.block[1]
        scales = self.scales.read(stack).float().view(self.scales.shape[-2:])
        return Packed(codes, scales[of_rows[:, None], of_groups][None], self.format)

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

    @property
    def format(self) -> Format:
        return _MXFP4

    def packed_rows(self, matrix: int, rows: slice) -> Packed:
        """The rows are outputs. A stored byte has its first code in the low bits."""
        stored = (slice(matrix, matrix + 1), rows)
        pairs = super()._read_box(stored).flatten(2)
        return Packed(pairs << 4 | pairs >> 4, self.scales.read(stored), _MXFP4)

    def _read_box(self, box: Region) -> torch.Tensor:
        experts, inputs, outputs = box
        groups = slice(inputs.start // _FP4_GROUP, -(-inputs.stop // _FP4_GROUP))
        first = inputs.start - groups.start * _FP4_GROUP
        result = torch.empty([at.stop - at.start for at in box])
        for expert, matrix in enumerate(result, experts.start):  # one by one, as unpacking takes much memory
            stored = (slice(expert, expert + 1), outputs, groups)
            pairs, exponents = super()._read_box(stored)[0].int(), self.scales.read(stored)[0].int()
            values = _MXFP4.table(pairs.device)[torch.stack([pairs & 15, pairs >> 4], 3).flatten(2)]
            matrix.copy_(values.ldexp(exponents[..., None] - _EXPONENT_BIAS).flatten(1)[:, first:][:, : len(matrix)].T)
        return result


def stated_format(settings: dict[str, Any]) -> Format:
    """Return the format that a `quantization_config` names, or refuse it."""
    if not isinstance(settings, dict):
        raise InputError(f"quantization_config must be a JSON object, not {settings!r:.60}")
    if (method := settings.get("quant_method")) == "mxfp4":
        return _MXFP4
    if method == "bitsandbytes" or (not method and settings.get("load_in_4bit")):
        if not settings.get("load_in_4bit", settings.get("_load_in_4bit")):
            raise InputError("quantization_config: bitsandbytes is supported in 4 bits, and load_in_4bit is not set")
        return NF4 if settings.get("bnb_4bit_quant_type") == "nf4" else NF4._replace(name="fp4")
    if method != "fp8":
        raise InputError(
            f"quantization_config: quant_method {method!r} is not supported; only fp8, mxfp4 and bitsandbytes are. "
            "Train from the unquantized model"
        )
    match block := settings.get("weight_block_size"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return Format("fp8", columns)
    raise InputError(f"quantization_config: fp8 needs a weight_block_size such as [128, 128], not {block}")


def with_scales(entries: dict[str, StoredTensor], settings: dict[str, Any] | None) -> dict[str, StoredTensor]:
    """Join each quantized tensor and its scales into one entry, which counts as bfloat16."""
    kind = stated_format(settings).name if settings else None
    if kind in ("nf4", "fp4"):
        return with_four_bit_states(entries)
    if state := next(filter(STATE_KEY.fullmatch, entries), None):
        raise InputError(
            f"{entries[state].path} holds bitsandbytes' {state}, but config.json has no quantization_config for that"
        )
    if not settings:
        return entries
    joined = dict(entries)
    for key, entry in entries.items():
        if kind == "mxfp4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            joined[name] = _mxfp4(joined.pop(key), _take_scales(joined, f"{name}_scales", entry, "MXFP4"))
        elif kind == "fp8" and entry.dtype.startswith("F8") and "_scale_inv" not in key:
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
    if not (kind := _FP8_NAMES.get(values.dtype)):
        raise InputError(f"{values.path}: {values.key} is in {values.dtype}; only E4M3 and E5M2 are supported")
    *stack, height, width = values.shape
    scales.require_shape((*stack, -(-height // rows), -(-width // columns)))
    return Fp8Blocks(values.path, values.key, values.shape, "BF16", scales=scales, block=(rows, columns), kind=kind)


def _mxfp4(values: StoredTensor, scales: StoredTensor) -> StoredTensor:
    if {values.dtype, scales.dtype} != {"U8"}:
        raise InputError(f"{values.path}: {values.key} and its scales must hold bytes (U8)")
    if len(scales.shape) != 3 or values.shape != (*scales.shape, _FP4_GROUP // 2):
        raise InputError(f"{values.path}: {values.key} has shape {values.shape}, and its scales have {scales.shape}")
    experts, outputs, groups = scales.shape
    return Mxfp4(values.path, values.key, (experts, groups * _FP4_GROUP, outputs), "BF16", scales=scales)

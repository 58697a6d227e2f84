"""Frozen matrices in 4 or 8 bits, and products with them, in plain torch.

Every format is held alike. A value is its code's entry in a table, times the scale of its group of consecutive values
in a row. That product is taken in float32, and rounded once to the dtype in which the model computes.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import torch

from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from megatron_grpo.kernels.layers.linear import linear

# The most bytes of a layer's experts that exist dequantized at once on a GPU. A CPU takes one expert at a time.
UNPACKED_EXPERT_BYTES = 1 << 29
WIDEST_GROUP = 128  # groups divide this, so that the kernels' tiles hold whole ones

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_POSITIVE = {
    "fp4": tuple(value / 12 for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)),  # bitsandbytes' own
    "mxfp4": (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0),
}
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_EXPONENT_BIAS = 127
_LEAST_LIBRARY_GROUP = 32
_VALUES_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 24}  # a CPU wants them in its cache, and a GPU wants few launches

FormatName = Literal["nf4", "fp4", "mxfp4", "fp8", "fp8_e5m2"]


class Format(NamedTuple):
    name: FormatName
    block: int  # consecutive values that share a scale in the checkpoint

    @property
    def per_byte(self) -> int:
        """How many codes a byte holds. Of two, the first is in the high bits."""
        return 1 if self.name in _FP8 else 2

    @property
    def scale_dtype(self) -> torch.dtype:
        """A byte is a biased exponent of 2."""
        return torch.uint8 if self.name == "mxfp4" else torch.float32

    def table(self, device: torch.device) -> torch.Tensor:
        """Return the float32 value of each code."""
        return _table(self.name, device)


@dataclass(frozen=True, eq=False)
class Packed:
    """A stack of matrices. A linear layer's has one, and a layer's experts have one each."""

    codes: torch.Tensor  # uint8 [matrices, rows, bytes]
    scales: torch.Tensor  # [matrices, rows, groups]
    format: Format
    is_inputs_first: bool = False  # its rows are the inputs, and not the outputs

    @property
    def shape(self) -> tuple[int, int, int]:
        matrices, rows, columns = self.codes.shape
        return matrices, rows, columns * self.format.per_byte

    @property
    def group(self) -> int:
        return self.shape[2] // self.scales.shape[2]

    def in_groups_of(self, group: int) -> "Packed":
        """Return the same values, with a scale for each of these smaller groups."""
        return replace(self, scales=self.scales.repeat_interleave(self.group // group, 2))

    def narrow(self, dim: int, first: int, length: int) -> "Packed":
        """Return a view. Along the columns, it must hold whole groups."""
        per_byte, group = (self.format.per_byte, self.group) if dim == 2 else (1, 1)
        codes = self.codes.narrow(dim, first // per_byte, length // per_byte)
        return replace(self, codes=codes, scales=self.scales.narrow(dim, first // group, length // group))


def unpack(packed: Packed, dtype: torch.dtype) -> torch.Tensor:
    """Return the values, as [matrices, rows, columns]."""
    codes, scales, name = packed.codes.flatten(0, 1), packed.scales.flatten(0, 1), packed.format.name
    if codes.is_cpu and name == "nf4" and packed.group >= _LEAST_LIBRARY_GROUP:  # the same values, twice as fast
        import_bitsandbytes()
        flat = codes.reshape(-1, 1), scales.flatten()
        return torch.ops.bitsandbytes.dequantize_4bit.default(*flat, packed.group, name, packed.shape, dtype)
    values = codes.new_empty(*scales.shape, packed.group, dtype=dtype)
    rows = max(_VALUES_AT_ONCE[codes.device.type] // packed.shape[2], 1)
    for part, own_codes, factors in zip(values.split(rows), codes.split(rows), scales.split(rows), strict=True):
        found = _values_of_bytes(name, codes.device).index_select(0, own_codes.int().flatten())
        factors = _powers_of_two(codes.device)[factors.int()] if factors.dtype == torch.uint8 else factors
        torch.mul(found.view(torch.float32).view(part.shape), factors[..., None], out=part)
    return values.view(packed.shape)


def packed_linear(rows: torch.Tensor, weight: Packed, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Compute `linear`, with the bits that it gives on the dequantized weight."""
    return linear(rows, unpack(weight, rows.dtype)[0], bias, dtype)


def packed_grouped_product(rows: torch.Tensor, stack: Packed, ends: torch.Tensor, transposed: bool) -> torch.Tensor:
    """Compute `grouped_product` with the stack's matrices, or their transposes. An idle group's is not unpacked."""
    results = rows.new_empty(len(rows), stack.shape[1 if transposed else 2])
    for group, (first, end) in enumerate(pairwise([0, *ends.tolist()])):
        if first < end:
            matrix = unpack(stack.narrow(0, group, 1), rows.dtype)[0]
            torch.mm(rows[first:end], matrix.T if transposed else matrix, out=results[first:end])
    return results


@cache
def _table(name: FormatName, device: torch.device) -> torch.Tensor:
    if name in _FP8:
        return torch.arange(256, dtype=torch.uint8).view(_FP8[name]).float().to(device)
    values = _NF4 if name == "nf4" else (*_POSITIVE[name], *(-value for value in _POSITIVE[name]))
    return torch.tensor(values, dtype=torch.float32, device=device)


@cache
def _values_of_bytes(name: FormatName, device: torch.device) -> torch.Tensor:
    """One element for each byte, which holds its one or two float32 values, so that one look-up finds both."""
    table = _table(name, device)
    return table if name in _FP8 else torch.cartesian_prod(table, table).view(torch.int64).flatten()


@cache
def _powers_of_two(device: torch.device) -> torch.Tensor:
    return torch.tensor([2.0 ** (byte - _EXPONENT_BIAS) for byte in range(256)]).float().to(device)

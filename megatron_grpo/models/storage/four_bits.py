"""Tensors in bitsandbytes' 4 bits: those of a folder that it has saved, and those that it quantizes as they are read.

Its blocks are consecutive values of the whole flattened tensor, so one may run on from a row into the next.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from megatron_grpo.kernels.layers.packed import WIDEST_GROUP, Format, Packed
from megatron_grpo.models.storage.tensor_files import Region, StoredTensor

NF4 = Format("nf4", 64)  # as `BitsAndBytesConfig(bnb_4bit_quant_type="nf4")` has it
_VALUES_AT_ONCE = 1 << 22  # on a CPU, quantizing takes some 20 bytes for each


@dataclass(frozen=True, kw_only=True)
class FourBitBlocks(StoredTensor, ABC):
    kind: Format

    @property
    def format(self) -> Format:
        return self.kind

    def packed_rows(self, matrix: int, rows: slice) -> Packed:
        height, width = self.shape[-2:]
        codes, scales, values = self._covering(*((matrix * height + row) * width for row in (rows.start, rows.stop)))
        group = math.gcd(self.kind.block, WIDEST_GROUP, width)
        codes = codes[values.start // 2 : values.stop // 2]
        scales = scales.repeat_interleave(self.kind.block // group)[values.start // group : values.stop // group]
        return Packed(codes.view(1, -1, width // 2), scales.view(1, -1, width // group), self.kind)

    def _read_box(self, box: Region) -> torch.Tensor:
        stride, (name, block) = math.prod(self.shape[1:]), self.kind
        codes, scales, values = self._covering(box[0].start * stride, box[0].stop * stride)
        codes = F.pad(codes.cpu(), (0, -len(codes) % (block // 2)))
        library = import_bitsandbytes()
        state = library.QuantState(scales.cpu(), (len(scales), block), None, block, name, torch.float32)
        flat = library.dequantize_4bit(codes[:, None], state).flatten()
        return flat[values].view(-1, *self.shape[1:])[(slice(None), *box[1:])]

    def _covering(self, first: int, stop: int) -> tuple[torch.Tensor, torch.Tensor, slice]:
        """Return the codes and scales of the blocks that hold these values, and the values' place among theirs."""
        blocks = range(first // self.kind.block, -(-stop // self.kind.block))
        before = blocks.start * self.kind.block
        return *self._blocks(blocks), slice(first - before, stop - before)

    @abstractmethod
    def _blocks(self, blocks: range) -> tuple[torch.Tensor, torch.Tensor]:
        """Return their flat codes, and a float32 scale for each. The tensor's last block may be short."""


@dataclass(frozen=True, kw_only=True)
class QuantizedAsRead(FourBitBlocks):
    """Each block depends on its own stored values alone, so every rank and every dtype gets the same codes."""

    original: StoredTensor

    @classmethod
    def of(cls, original: StoredTensor) -> "QuantizedAsRead":
        return cls(original.path, original.key, original.shape, original.dtype, kind=NF4, original=original)

    def _blocks(self, blocks: range) -> tuple[torch.Tensor, torch.Tensor]:
        first, stop, stride = blocks.start * NF4.block, blocks.stop * NF4.block, math.prod(self.shape[1:])
        values = self.original.read((slice(first // stride, -(-stop // stride)),)).flatten()
        # A CPU core takes half a minute for a billion. But `export` must leave a GPU to the run that may fill it.
        device = "cuda" if torch.cuda.memory_reserved() else "cpu"
        codes, scales = [], []
        for part in values[first % stride :][: stop - first].split(_VALUES_AT_ONCE):
            part = part.to(device).float()
            if not part.isfinite().all():
                raise InputError(f"{self.path}: {self.key} holds values that are not finite, so it cannot be quantized")
            packed, state = import_bitsandbytes().quantize_4bit(part, blocksize=NF4.block, quant_type=NF4.name)
            codes.append(packed.flatten())
            scales.append(state.absmax)
        return torch.cat(codes), torch.cat(scales)

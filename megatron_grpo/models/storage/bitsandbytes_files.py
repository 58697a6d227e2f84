"""The weights of a folder that transformers has saved in bitsandbytes' 4 bits.

Beside a weight's codes lie its scales, the value of each code, and its settings as JSON. With double quantization, the
scales are themselves codes of 8 bits, with a table and scales of their own.
"""

import json
import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.layers.packed import Format
from megatron_grpo.models.storage.four_bits import FourBitBlocks
from megatron_grpo.models.storage.tensor_files import StoredTensor
from megatron_grpo.parallel import heartbeat

STATE_KEY = re.compile(r"(.*)\.quant_state\.bitsandbytes__\w+")
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class _State(BaseModel):
    quant_type: Literal["nf4", "fp4"]
    blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
    shape: tuple[PositiveInt, ...]
    nested_blocksize: PositiveInt | None = None
    nested_offset: FiniteFloat | None = None


class _Flat(NamedTuple):
    """A tensor that is read by its place in its file. To open that would parse six entries for each of its weights."""

    entry: StoredTensor
    start: int
    stop: int
    dtype: torch.dtype = torch.uint8

    @property
    def length(self) -> int:
        return (self.stop - self.start) // self.dtype.itemsize

    def read(self, first: int = 0, stop: int | None = None) -> torch.Tensor:
        heartbeat.beat()
        size, stop = self.dtype.itemsize, self.length if stop is None else min(stop, self.length)
        data = np.fromfile(self.entry.path, np.uint8, (stop - first) * size, offset=self.start + first * size)
        return torch.from_numpy(data).view(self.dtype)


class _Nesting(NamedTuple):
    table: _Flat
    scales: _Flat
    block: int
    offset: float


@dataclass(frozen=True, kw_only=True)
class SavedBlocks(FourBitBlocks):
    codes: _Flat
    scales: _Flat
    nesting: _Nesting | None

    def _blocks(self, blocks: range) -> tuple[torch.Tensor, torch.Tensor]:
        scales = self.scales.read(blocks.start, blocks.stop)
        if nesting := self.nesting:
            outer = nesting.scales.read().float()[torch.arange(blocks.start, blocks.stop) // nesting.block]
            scales = nesting.table.read().float()[scales.int()] * outer + nesting.offset
        if not scales.isfinite().all():
            raise InputError(f"{self.path}: {self.key} has scales that are not finite")
        return self.codes.read(blocks.start * self.kind.block // 2, blocks.stop * self.kind.block // 2), scales.float()


def with_four_bit_states(entries: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Join each weight and all that belongs to it into one entry, which counts as bfloat16."""
    joined, spans = dict(entries), cache(_spans)

    def take(key: str, weight: str, beside: StoredTensor) -> _Flat:
        if key not in joined:
            raise InputError(f"{beside.path}: {weight} is in bitsandbytes' 4 bits, but {key} is missing")
        start, stop = spans(joined[key].path)[key]
        return _Flat(joined.pop(key), start, stop)

    for match in filter(None, map(STATE_KEY.fullmatch, entries)):
        name, beside = match[1], entries[match[0]]
        state = _read_state(take(match[0], name, beside))
        suffixes = ["", ".absmax", ".quant_map"]
        suffixes += [".nested_absmax", ".nested_quant_map"] if state.nested_blocksize else []
        joined[name] = _checked(state, *(take(name + suffix, name, beside) for suffix in suffixes))
    if lone := next((key for key in joined if key.endswith((".absmax", ".nested_absmax"))), None):
        raise InputError(f"{joined[lone].path}: no quant_state describes {lone}, so its weight cannot be read")
    return joined


def _spans(path: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor starts and stops in a file that safetensors has accepted."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        start = file.tell()
    return {key: (start + each["data_offsets"][0], start + each["data_offsets"][1]) for key, each in header.items()}


def _read_state(stored: _Flat) -> _State:
    where = f"{stored.entry.path}: {stored.entry.key}"
    try:
        state = _State.model_validate_json(stored.read().numpy().tobytes() if stored.length else b"")
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{where} is damaged: {': '.join(map(str, [*first['loc'], first['msg']]))}") from None
    if not state.shape or (state.nested_blocksize is None) != (state.nested_offset is None):
        raise InputError(f"{where} is damaged: it lacks the shape, or half of the nested settings")
    return state


def _checked(state: _State, codes: _Flat, scales: _Flat, table: _Flat, *nested: _Flat) -> SavedBlocks:
    kind, size = Format(state.quant_type, state.blocksize), math.prod(state.shape)
    blocks, nesting = -(-size // kind.block), None
    _sized(codes, -(-size // 2), is_float=False)  # as bytes, whatever `bnb_4bit_quant_storage` has made of them
    if not _sized(table, 16).read().float().allclose(kind.table(torch.device("cpu")), rtol=1e-2, atol=0):
        raise InputError(f"{table.entry.path}: {table.entry.key} does not hold the values of {kind.name}")
    if state.nested_blocksize and state.nested_offset is not None:
        outer = _sized(nested[0], -(-blocks // state.nested_blocksize))
        nesting = _Nesting(_sized(nested[1], 256), outer, state.nested_blocksize, state.nested_offset)
    scales = _sized(scales, blocks, is_float=not nesting)
    path, key = codes.entry.path, codes.entry.key
    return SavedBlocks(path, key, state.shape, "BF16", kind=kind, codes=codes, scales=scales, nesting=nesting)


def _sized(flat: _Flat, length: int, is_float: bool = True) -> _Flat:
    entry = flat.entry
    if is_float and entry.dtype not in _FLOATS:
        raise InputError(f"{entry.path}: {entry.key} holds {entry.dtype}, but its quant_state implies floats")
    flat = flat._replace(dtype=_FLOATS[entry.dtype]) if is_float else flat
    if flat.length != length:
        unit = "numbers" if is_float else "bytes"
        raise InputError(
            f"{entry.path}: {entry.key} has {flat.length:,} {unit}, but its quant_state implies {length:,}"
        )
    return flat

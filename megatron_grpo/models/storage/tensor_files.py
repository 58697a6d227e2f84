"""The tensors in safetensors files, which are read a box at a time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.layers.packed import Format, Packed
from megatron_grpo.parallel import heartbeat

Region = tuple[slice, ...]  # dimensions that it leaves out are whole


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor lies."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("F", "BF"))

    @property
    def format(self) -> Format | None:
        """Set if it is quantized. `read` then gives the dequantized values."""
        return None

    def packed_rows(self, matrix: int, rows: slice) -> Packed:
        """Read whole rows of one of its matrices in its `format`, as they are stored."""
        raise NotImplementedError

    def read(self, region: Region = ()) -> torch.Tensor:
        heartbeat.beat()
        region += (slice(None),) * (len(self.shape) - len(region))
        return self._read_box(tuple(slice(*at.indices(size)[:2]) for at, size in zip(region, self.shape, strict=True)))

    def require_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise InputError(f"{self.path}: {self.key} has shape {self.shape}, but config.json implies {shape}")

    def _read_box(self, box: Region) -> torch.Tensor:
        """Read a box, and close the file again, so that its pages do not pile up in this process."""
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.key)[box] if box else file.get_tensor(self.key)


@dataclass(frozen=True, kw_only=True)
class Unstacked(StoredTensor):
    """One projection of one expert, in a tensor that holds all experts."""

    stack: StoredTensor
    expert: int
    first_row: int  # the rows of up_proj follow those of gate_proj

    @property
    def format(self) -> Format | None:
        return self.stack.format

    def packed_rows(self, matrix: int, rows: slice) -> Packed:
        return self.stack.packed_rows(self.expert, self._in_stack(rows))

    def _read_box(self, box: Region) -> torch.Tensor:
        return self.stack.read((slice(self.expert, self.expert + 1), self._in_stack(box[0]), box[1]))[0]

    def _in_stack(self, rows: slice) -> slice:
        return slice(self.first_row + rows.start, self.first_row + rows.stop)


def list_tensors(paths: Iterable[Path]) -> Iterator[StoredTensor]:
    for path in paths:
        try:
            # For torch it maps the file as writable, which Linux refuses if the file is larger than the memory.
            with safe_open(path, "np") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                entries = [
                    StoredTensor(path, key, tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()
                ]
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path}: cannot read the weights: {error}") from error
        yield from entries


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # as the umask has it; safetensors would let only its owner read the file
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    with suppress(OSError):  # some mounted stores have no modes
        path.chmod(mode)

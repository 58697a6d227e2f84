"""Find the checkpoint that a command names, and read its tensors without Megatron and without running code from it."""

import pickle
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from megatron_grpo.checkpoint.best import Best
from megatron_grpo.checkpoint.manifest import (
    MANIFEST,
    TENSORS,
    DamagedCheckpoint,
    Manifest,
    find_damage,
    newest_first,
    read_manifest,
)
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture, ModelSource
from megatron_grpo.models.lora import Adapter, LoraSize
from megatron_grpo.models.storage.tensor_files import Region
from megatron_grpo.sync.buckets import Bucket, Shapes, on_host, plan_buckets
from megatron_grpo.sync.folder import SHARD_BYTES, read_constants

_METADATA = "torch.distributed.checkpoint.metadata"
_ALLOWED = {
    *((_METADATA, name) for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    *((_METADATA, f"{kind}StorageMetadata") for kind in ("Bytes", "Chunk", "Tensor")),
    (_METADATA, "_MEM_FORMAT_ENCODING"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
    ("torch", "float32"),
}


def find_checkpoint(path: Path, best: bool = False) -> Path:
    """`path` is a checkpoint, or a run or `checkpoints/` folder, whose newest or `best` is taken."""
    if best:
        for checkpoints in (path, path / "checkpoints"):
            if record := Best.read(checkpoints):
                if not (folder := record.folder(checkpoints)).exists():
                    raise InputError(f"the best checkpoint, {folder}, has been moved or removed")
                return folder
        raise InputError(f"{path} has no best checkpoint; a run with checkpoint.best has one once it has evaluated")
    if (path / MANIFEST).exists() or (path / TENSORS).exists():
        return path
    if folders := newest_first(path) or newest_first(path / "checkpoints"):
        return folders[0]
    raise InputError(f"{path} is not a checkpoint, and holds none")


def read_verified(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if damage := find_damage(folder, manifest, manifest.files):
        raise DamagedCheckpoint(folder, damage)
    return manifest


def read_tensors(folder: Path, shapes: Shapes, dtype: torch.dtype, bucket_bytes: int) -> Iterator[Bucket]:
    reader = SafeReader(folder / TENSORS)
    for bucket_shapes in plan_buckets(shapes, dtype, bucket_bytes):
        bucket = Bucket.empty(bucket_shapes, dtype, torch.device("cpu"))
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            dcp.load({f"weights.{n}": t for n, t in bucket.tensors().items()}, storage_reader=reader, no_dist=True)
        yield bucket


def stored_shapes(folder: Path) -> Shapes:
    """The shapes of the weights that a checkpoint holds."""
    entries = SafeReader(folder / TENSORS).read_metadata().state_dict_metadata.items()
    shapes = {key: tuple(entry.size) for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}
    return {key.removeprefix("weights."): shape for key, shape in shapes.items() if key.startswith("weights.")}


def read_adapter(folder: Path, manifest: Manifest, model: Architecture, dtype: torch.dtype) -> Adapter | None:
    if not manifest.adapter:
        return None
    sizes = {key: LoraSize(*size) for key, size in manifest.adapter.sizes.items()}
    adapter = Adapter(model, sizes, manifest.adapter.rslora)
    return replace(adapter, stored=on_host(read_tensors(folder, adapter.shapes, dtype, SHARD_BYTES)).__getitem__)


def read_for_engine(
    folder: Path, base: ModelSource, dtype: torch.dtype, device: torch.device, bucket_bytes: int
) -> Iterator[Bucket]:
    """The stream that a run without LoRA sent at that step. `base` is the model that it began with."""
    yield from (each.to(device) for each in read_tensors(folder, base.architecture.shapes(), dtype, bucket_bytes))
    yield from read_constants(base, device, bucket_bytes)


@dataclass(frozen=True, kw_only=True)
class InCheckpoint(ModelSource):
    """The model that a run without LoRA began with, with the weights that it had at a checkpoint."""

    checkpoint: Path

    def read(self, name: str, region: Region = ()) -> torch.Tensor:
        return self._trained[name][region] if name in self._trained else super().read(name, region)

    @cached_property
    def _trained(self) -> dict[str, torch.Tensor]:
        return on_host(read_tensors(self.checkpoint, self.architecture.shapes(), torch.float32, SHARD_BYTES))


class SafeReader(dcp.FileSystemReader):
    """The index is a pickle, which may name only torch's plain records. Torch reads the tensors with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.read_metadata()  # a refusal raised inside torch's loader would come back as a traceback

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            index = _IndexUnpickler(file).load()
        # Torch would unpickle an entry of any other kind without `weights_only`.
        entries = index.state_dict_metadata.items()
        index.state_dict_metadata = {key: entry for key, entry in entries if type(entry) is dcp.TensorStorageMetadata}
        return index


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":  # where it was saved; the module varies
            return PurePath
        if (module, name) not in _ALLOWED:
            raise InputError(f"the checkpoint's index names {module}.{name}, which no checkpoint needs; not loading it")
        return super().find_class(module, name)

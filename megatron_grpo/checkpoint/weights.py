"""Find the checkpoint that a command names, and read its weights without Megatron."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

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
from megatron_grpo.checkpoint.reader import SafeReader
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture, ModelSource
from megatron_grpo.models.lora import Adapter, LoraSize
from megatron_grpo.sync.buckets import Bucket, Shapes, on_host, plan_buckets
from megatron_grpo.sync.folder import SHARD_BYTES, read_constants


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
    reader.read_metadata()  # a refusal raised inside torch's loader would come back as a traceback
    for bucket_shapes in plan_buckets(shapes, dtype, bucket_bytes):
        bucket = Bucket.empty(bucket_shapes, dtype, torch.device("cpu"))
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            dcp.load({f"weights.{n}": t for n, t in bucket.tensors().items()}, storage_reader=reader, no_dist=True)
        yield bucket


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

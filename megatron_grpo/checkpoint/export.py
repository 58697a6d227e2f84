"""Turn a checkpoint into a Hugging Face folder, in one process, one shard in memory at a time."""

import logging
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import (
    MANIFEST,
    MODEL_FILES,
    TENSORS,
    UNTRAINED,
    DamagedCheckpoint,
    find_damage,
    newest_first,
    read_manifest,
)
from megatron_grpo.checkpoint.reader import SafeReader
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.models.tensor_files import list_tensors
from megatron_grpo.sync.buckets import Bucket, Shapes, plan_buckets
from megatron_grpo.sync.folder import read_as_stored, write_description, write_safetensors

logger = logging.getLogger(__name__)

_DRAFT = ".megatron-grpo-export"  # a name that nobody else uses, because a killed export's is removed


def export_checkpoint(path: Path, destination: Path, dtype_name: str | None, shard_bytes: int) -> None:
    """`path` is a checkpoint, or a run or `checkpoints/` folder, whose newest is taken."""
    folder = _locate(path)
    destination = destination.resolve()
    # A folder that exists cannot be swapped for another: it may be a mounted volume, or a shell's own.
    in_place = destination.exists()
    draft = destination / _DRAFT if in_place else destination.with_name(f".{destination.name}{_DRAFT}")
    if in_place and (not destination.is_dir() or set(destination.iterdir()) - {draft}):
        raise InputError(f"{destination} exists and is not an empty folder")
    manifest = read_manifest(folder)
    if damage := find_damage(folder, manifest, manifest.files):
        raise DamagedCheckpoint(folder, damage)
    dtype = {"float32": torch.float32, "bfloat16": torch.bfloat16}[dtype_name or manifest.dtype]
    shapes = open_model(str(folder / MODEL_FILES), weights=False, audit=False).architecture.shapes()
    names = (name for name in manifest.files if Path(name).match(f"{UNTRAINED}/*.safetensors"))
    untrained = list_tensors(folder / name for name in sorted(names))
    with durable.building(destination, draft):
        write_description(folder / MODEL_FILES, draft, dtype)
        trained = _read_buckets(folder / TENSORS, shapes, dtype, shard_bytes)
        write_safetensors(chain(trained, read_as_stored({each.key: each for each in untrained}, shard_bytes)), draft)
        if in_place:
            durable.publish_model_into(draft, destination)
        else:
            durable.publish_folder(draft, destination)
    logger.info("exported step %d to %s", manifest.step, destination)


def _locate(path: Path) -> Path:
    if (path / MANIFEST).exists() or (path / TENSORS).exists():
        return path
    for folder in [*newest_first(path), *newest_first(path / "checkpoints")]:
        return folder
    raise InputError(f"{path} is not a checkpoint, and holds none")


def _read_buckets(folder: Path, shapes: Shapes, dtype: torch.dtype, shard_bytes: int) -> Iterator[Bucket]:
    reader = SafeReader(folder)
    reader.read_metadata()  # a refusal raised inside torch's loader would come back as a traceback
    for bucket_shapes in plan_buckets(shapes, dtype, shard_bytes):
        bucket = Bucket.empty(bucket_shapes, dtype, torch.device("cpu"))
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            dcp.load({f"weights.{n}": t for n, t in bucket.tensors().items()}, storage_reader=reader, no_dist=True)
        yield bucket

"""Turn a checkpoint into a Hugging Face folder, in one process, one shard in memory at a time."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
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
    Manifest,
    find_damage,
    newest_first,
    read_manifest,
)
from megatron_grpo.checkpoint.reader import SafeReader
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture, ModelSource, open_model
from megatron_grpo.models.fingerprints import model_identity
from megatron_grpo.models.lora import Adapter, Size
from megatron_grpo.models.tensor_files import list_tensors
from megatron_grpo.sync.adapter import write_adapter
from megatron_grpo.sync.buckets import Bucket, Shapes, on_host, plan_buckets
from megatron_grpo.sync.folder import SHARD_BYTES, read_as_stored, read_buckets, write_description, write_safetensors

logger = logging.getLogger(__name__)

_DRAFT = ".megatron-grpo-export"  # a name that nobody else uses, because a killed export's is removed


def export_checkpoint(
    path: Path, destination: Path, dtype_name: str | None, shard_bytes: int, as_adapter: bool, base: str | None
) -> None:
    """`path` is a checkpoint, or a run or `checkpoints/` folder, whose newest is taken.

    With LoRA, `base` is where the frozen model is, if it has moved.
    """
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
    if not manifest.adapter and (as_adapter or base):
        raise InputError(f"{folder} holds a whole model; --adapter and --model are for runs with LoRA")
    model = open_model(str(folder / MODEL_FILES), weights=False, audit=False).architecture
    adapter, base = _read_adapter(folder, manifest, model, dtype), base or manifest.config["model"]["path"]
    with durable.building(destination, draft):
        if adapter and as_adapter:
            write_adapter(adapter, adapter.initial, base, draft)
        else:
            write_description(folder / MODEL_FILES, draft, dtype)
            if adapter:
                write_safetensors(_merged(_open_base(base, manifest), adapter, dtype, shard_bytes), draft)
            else:
                write_safetensors(_whole(folder, manifest, model, dtype, shard_bytes), draft)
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


def _whole(folder: Path, manifest: Manifest, model: Architecture, dtype: torch.dtype, size: int) -> Iterator[Bucket]:
    names = (name for name in manifest.files if Path(name).match(f"{UNTRAINED}/*.safetensors"))
    untrained = {each.key: each for each in list_tensors(folder / name for name in sorted(names))}
    return chain(_read_buckets(folder / TENSORS, model.shapes(), dtype, size), read_as_stored(untrained, size))


def _merged(base: ModelSource, adapter: Adapter, dtype: torch.dtype, size: int) -> Iterator[Bucket]:
    buckets = read_buckets(replace(base, adapter=adapter), dtype, torch.device("cpu"), size)
    return chain(buckets, read_as_stored(base.weights.carried, size))


def _read_adapter(folder: Path, manifest: Manifest, model: Architecture, dtype: torch.dtype) -> Adapter | None:
    if not manifest.adapter:
        return None
    adapter = Adapter(
        model, {key: Size(*size) for key, size in manifest.adapter.sizes.items()}, manifest.adapter.rslora
    )
    return replace(
        adapter, stored=on_host(_read_buckets(folder / TENSORS, adapter.shapes, dtype, SHARD_BYTES)).__getitem__
    )


def _open_base(path: str, manifest: Manifest) -> ModelSource:
    advice = "The checkpoint holds only an adapter: give its base model with --model, or export with --adapter"
    try:
        source = open_model(path, audit=False, key="the base model")
    except InputError as error:
        raise InputError(f"{error}. {advice}") from None
    if model_identity(source)["weights"] != manifest.identity["weights"]:
        raise InputError(f"{path} does not hold the weights that the adapter was trained on. {advice}")
    return source


def _read_buckets(folder: Path, shapes: Shapes, dtype: torch.dtype, shard_bytes: int) -> Iterator[Bucket]:
    reader = SafeReader(folder)
    reader.read_metadata()  # a refusal raised inside torch's loader would come back as a traceback
    for bucket_shapes in plan_buckets(shapes, dtype, shard_bytes):
        bucket = Bucket.empty(bucket_shapes, dtype, torch.device("cpu"))
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            dcp.load({f"weights.{n}": t for n, t in bucket.tensors().items()}, storage_reader=reader, no_dist=True)
        yield bucket

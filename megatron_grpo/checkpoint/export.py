"""Turn a checkpoint into a Hugging Face folder, in one process, one shard in memory at a time."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import MODEL_FILES, UNTRAINED, Manifest
from megatron_grpo.checkpoint.weights import read_adapter, read_tensors, read_verified, stored_shapes
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture, ModelSource, open_model
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.quantization import with_quantization
from megatron_grpo.models.storage.fingerprints import weights_identity
from megatron_grpo.models.storage.lineage import Lineage, mark_merged
from megatron_grpo.models.storage.tensor_files import list_tensors
from megatron_grpo.sync.adapter import write_adapter
from megatron_grpo.sync.buckets import Bucket
from megatron_grpo.sync.folder import read_as_stored, read_buckets, write_description, write_safetensors
from megatron_grpo.sync.rounding import narrowed

logger = logging.getLogger(__name__)

_DRAFT = ".megatron-grpo-export"  # a name that nobody else uses, because a killed export's is removed


def export_checkpoint(
    folder: Path, destination: Path, dtype_name: str | None, shard_bytes: int, as_adapter: bool, base: str | None
) -> None:
    """With LoRA, `base` is where the frozen model is, if it has moved."""
    destination = destination.resolve()
    # A folder that exists cannot be swapped for another: it may be a mounted volume, or a shell's own.
    in_place = destination.exists()
    draft = destination / _DRAFT if in_place else destination.with_name(f".{destination.name}{_DRAFT}")
    if in_place and (not destination.is_dir() or any(path != draft for path in destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder")
    manifest = read_verified(folder)
    dtype = {"float32": torch.float32, "bfloat16": torch.bfloat16}[dtype_name or manifest.dtype]
    if not manifest.adapter and (as_adapter or base):
        raise InputError(f"{folder} holds a whole model; --adapter and --model are for runs with LoRA")
    model = open_model(str(folder / MODEL_FILES), weights=False, audit=False).architecture
    model = model.with_trained_tower(stored_shapes(folder))
    adapter, base = read_adapter(folder, manifest, model, dtype), base or manifest.config["model"]["path"]
    with durable.building(destination, draft):
        if adapter and as_adapter:
            write_adapter(adapter, adapter.initial, base, _lineage(manifest), folder / MODEL_FILES, draft)
        else:
            write_description(folder / MODEL_FILES, draft, dtype)
            if adapter:
                write_safetensors(_merged(_open_base(base, manifest), adapter, dtype, shard_bytes), draft)
                mark_merged(draft, _lineage(manifest).origin, adapter, adapter.initial)
            else:
                write_safetensors(_all_tensors(folder, manifest, model, dtype, shard_bytes), draft)
        if in_place:
            durable.publish_model_into(draft, destination)
        else:
            durable.publish_folder(draft, destination)
    logger.info("exported step %d to %s", manifest.step, destination)


def _lineage(manifest: Manifest) -> Lineage:
    assert manifest.adapter
    return Lineage(manifest.identity["weights"], manifest.adapter.origin, manifest.config["model"]["quantize"])


def _all_tensors(
    folder: Path, manifest: Manifest, model: Architecture, dtype: torch.dtype, size: int
) -> Iterator[Bucket]:
    names = (name for name in manifest.files if Path(name).match(f"{UNTRAINED}/*.safetensors"))
    untrained = {each.key: each for each in list_tensors(folder / name for name in sorted(names))}
    if manifest.dtype == "float32" and dtype == torch.bfloat16:
        trained = (narrowed(each) for each in read_tensors(folder, model.shapes(), torch.float32, 2 * size))
        return chain(trained, read_as_stored(untrained, size))
    return chain(read_tensors(folder, model.shapes(), dtype, size), read_as_stored(untrained, size))


def _merged(base: ModelSource, adapter: Adapter, dtype: torch.dtype, size: int) -> Iterator[Bucket]:
    buckets = read_buckets(replace(base, adapter=adapter), dtype, torch.device("cpu"), size)
    return chain(buckets, read_as_stored(base.weights.carried, size))


def _open_base(path: str, manifest: Manifest) -> ModelSource:
    advice = "The checkpoint holds only an adapter: give its base model with --model, or export with --adapter"
    try:
        source = open_model(path, audit=False, key="the base model")
    except InputError as error:
        raise InputError(f"{error}. {advice}") from None
    if weights_identity(source) != manifest.identity["weights"]:
        raise InputError(f"{path} does not hold the weights that the adapter was trained on. {advice}")
    return with_quantization(source, manifest.config["model"]["quantize"])

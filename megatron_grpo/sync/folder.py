"""Between a weight stream and a Hugging Face folder."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from pathlib import Path

import torch

from megatron_grpo.models import ModelSource
from megatron_grpo.models.storage.files import copy_files, description_files
from megatron_grpo.models.storage.tensor_files import StoredTensor, save_tensors
from megatron_grpo.sync.adapter import merged
from megatron_grpo.sync.buckets import Bucket, Form, fill_buckets

SHARD_BYTES = 1 << 30
_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


def read_buckets(
    source: ModelSource, dtype: torch.dtype, device: torch.device, bucket_bytes: int, form: Form = "merged"
) -> Iterator[Bucket]:
    """The stream that a trainer of this model would send."""
    adapter = source.adapter
    if adapter and form == "adapter":
        yield from fill_buckets(adapter.shapes, source.read, dtype, device, bucket_bytes)
        return
    buckets = fill_buckets(source.architecture.shapes(), source.read, dtype, device, bucket_bytes)
    factor = lru_cache(4)(source.read)  # the tensors of a layer's experts ask for the same stacks
    yield from merged(buckets, adapter, factor) if adapter and form == "merged" else buckets
    yield from read_constants(source, device, bucket_bytes)


def read_constants(source: ModelSource, device: torch.device, bucket_bytes: int) -> Iterator[Bucket]:
    return (bucket.to(device) for bucket in read_as_stored(source.constants, bucket_bytes))


def read_as_stored(tensors: Mapping[str, StoredTensor], bucket_bytes: int) -> Iterator[Bucket]:
    """Stream tensors that are never trained, and so keep their precision whatever the run's dtype."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        shapes = {name: each.shape for name, each in tensors.items() if _NARROW.get(each.dtype, torch.float32) == dtype}
        yield from fill_buckets(shapes, lambda name: tensors[name].read(), dtype, torch.device("cpu"), bucket_bytes)


def write_model(source: ModelSource, buckets: Iterable[Bucket], dtype: torch.dtype, folder: Path) -> None:
    """Write the trainer's stream, with the config, the tokenizer and the tensors that it leaves out from `source`."""
    write_description(source.description, folder, dtype)
    write_safetensors(chain(buckets, read_as_stored(source.weights.carried, SHARD_BYTES)), folder)


def write_safetensors(buckets: Iterable[Bucket], folder: Path) -> None:
    """Write a shard for each bucket, and their index. A single bucket becomes a plain model.safetensors."""
    folder.mkdir(parents=True, exist_ok=True)
    shards: list[tuple[Path, list[str]]] = []
    total_bytes = 0
    for bucket in buckets:
        path = folder / f"model-{len(shards) + 1:05d}.safetensors"
        save_tensors(bucket.to(torch.device("cpu")).tensors(), path)
        shards.append((path, list(bucket.shapes)))
        total_bytes += bucket.data.nbytes
    if len(shards) == 1:
        shards[0][0].rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for path, names in shards:
        renamed = path.rename(path.with_stem(f"{path.stem}-of-{len(shards):05d}"))
        weight_map |= dict.fromkeys(names, renamed.name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_description(source: Path, folder: Path, dtype: torch.dtype) -> None:
    """Copy config and tokenizer as they are, so that whatever read the source reads the copy, but for the dtype."""
    copy_files(source, description_files(source), folder)
    config = json.loads((source / "config.json").read_bytes())
    config.pop("transformers_weights", None)  # the name of the source's weights file
    config.pop("quantization_config", None)  # weights leave the trainer dequantized
    for section in filter(None, (config, config.get("text_config"))):
        for key in {"dtype", "torch_dtype"} & section.keys() or {"dtype"}:
            section[key] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))

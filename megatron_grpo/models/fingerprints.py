"""Tell a model by its content, so that it may move."""

import hashlib
import json
from pathlib import Path

from megatron_grpo.models.files import ADAPTER_WEIGHTS, description_files
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.source import ModelSource
from megatron_grpo.parallel import heartbeat

_BLOCK_BYTES = 1 << 20
_BLOCKS = 512  # of each file; a larger file is sampled evenly, so that start-up does not read a whole large model


def model_identity(source: ModelSource) -> dict[str, str]:
    identity = {"weights": _digest(sorted(set(source.files.values())))}
    return identity | {name: _digest([source.folder / name]) for name in description_files(source.folder)}


def adapter_identity(adapter: Adapter) -> str:
    """Of its sizes, and of the file that it starts from."""
    start = adapter.folder and _digest([adapter.folder / ADAPTER_WEIGHTS])
    return hashlib.sha256(json.dumps([adapter.sizes, adapter.rslora, start]).encode()).hexdigest()[:32]


def _digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                heartbeat.beat()
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]

"""Tell a model by its content, so that it may move."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.source import ModelSource
from megatron_grpo.models.storage.files import ADAPTER_WEIGHTS, description_files, tokenizer_files
from megatron_grpo.parallel import heartbeat

_BLOCK_BYTES = 1 << 20
_BLOCKS = 512  # of each file; a larger file is sampled evenly, so that start-up does not read a whole large model


def model_identity(source: ModelSource) -> dict[str, str]:
    identity = {"weights": weights_identity(source)}
    return identity | {name: digest_files([source.folder / name]) for name in description_files(source.folder)}


def weights_identity(source: ModelSource) -> str:
    return digest_files(sorted(set(source.files.values())))


def tokenizer_identity(folder: Path) -> str:
    return digest_files(folder / name for name in tokenizer_files(folder))


def adapter_identity(adapter: Adapter) -> str:
    """Return a digest of the adapter's sizes, and of the file that it starts from."""
    start = adapter.folder and digest_files([adapter.folder / ADAPTER_WEIGHTS])
    return hashlib.sha256(json.dumps([adapter.sizes, adapter.rslora, start]).encode()).hexdigest()[:32]


def digest_files(paths: Iterable[Path]) -> str:
    return _digest(tuple((path, (status := path.stat()).st_size, status.st_ctime_ns) for path in paths))


@lru_cache(64)  # each save and export asks for that of the base weights
def _digest(files: tuple[tuple[Path, int, int], ...]) -> str:
    digest = hashlib.sha256()
    for path, size, _ in files:
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                heartbeat.beat()
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]

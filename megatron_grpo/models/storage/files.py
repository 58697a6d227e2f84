"""Which files make up a Hugging Face model, and how they get here from the hub."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import tqdm

from megatron_grpo.errors import InputError
from megatron_grpo.parallel import heartbeat

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_LINEAGE = "adapter_lineage.json"
# In config.json, so that it lasts through a copy, the hub, transformers' `save_pretrained` and further training.
MERGED_KEY = "megatron_grpo_merged_adapters"
GENERATION_CONFIG = "generation_config.json"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*.jinja")
# The files of a part belong together. An adapter may bring any of the parts, in place of its base model's.
TOKENIZER_PARTS = (
    (GENERATION_CONFIG,),
    ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    TEMPLATE_FILES,
    (
        *("tokenizer.*", "vocab.*", "merges.txt", "*.tiktoken", "tiktoken.model"),
        *("*tekken*.json", "spiece.model", "sentencepiece*.model"),
    ),
)
_TOKENIZER_PATTERNS = tuple(pattern for part in TOKENIZER_PARTS for pattern in part)
# All that transformers may read for a config, a tokenizer or a processor.
_DESCRIPTION_PATTERNS = (
    "config.json",
    "config.*.json",
    *_TOKENIZER_PATTERNS,
    "tokenizer*",
    "*processor_config.json",  # a model with a vision tower does not load without these
    # We never run these, but a copied config may name them in its `auto_map`.
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
)


def description_files(folder: Path) -> list[str]:
    """The names of a model folder's config and tokenizer files. config.json is the first."""
    return files_like(folder, _DESCRIPTION_PATTERNS)


def tokenizer_files(folder: Path) -> list[str]:
    return files_like(folder, _TOKENIZER_PATTERNS)


def files_like(folder: Path, patterns: Iterable[str]) -> list[str]:
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return list(dict.fromkeys(str(path.relative_to(folder)) for path in paths if path.is_file()))


def copy_files(source: Path, names: Iterable[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def weight_files(folder: Path) -> list[Path]:
    """Return the weights' files that transformers would load, in its order. They may be missing."""
    name = read_json(folder / "config.json").get("transformers_weights")
    name = name or (_INDEX if (folder / _INDEX).is_file() and not (folder / _SINGLE).is_file() else _SINGLE)
    if not str(name).endswith(".json"):
        return [folder / str(name)]
    weight_map = read_json(folder / name).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{folder / name} has no weight_map, which gives each tensor's file")
    return [folder / shard for shard in sorted(set(map(str, weight_map.values())))]


def locate(path: str, weights: bool, key: str) -> Path:
    """Return the model's folder, which is downloaded if need be. `key` is the setting that errors name."""
    if folder := _local(path, key):
        return folder
    patterns = [*_DESCRIPTION_PATTERNS, "*.safetensors.index.json", ADAPTER_CONFIG]
    folder = _download(path, key, patterns)
    if weights and (folder / "config.json").is_file():  # only now are their names known
        names = [str(file.relative_to(folder)) for file in weight_files(folder)]
        folder = _download(path, key, [*patterns, _SINGLE, *names], commit=folder.name)
    return folder


def locate_adapter(path: str) -> Path:
    patterns = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_LINEAGE, *_TOKENIZER_PATTERNS]
    folder = _local(path, "lora.path") or _download(path, "lora.path", patterns)
    if not (folder / ADAPTER_CONFIG).exists():
        hint = "; did you mean its adapter folder?" if (folder / "adapter" / ADAPTER_CONFIG).exists() else ""
        if (folder / "checkpoint.json").exists():
            hint = "; `megatron-grpo export --adapter` makes one from a checkpoint"
        raise InputError(f"lora.path: {path} is not a PEFT adapter, as it has no {ADAPTER_CONFIG}{hint}")
    return folder


def read_json(path: Path) -> dict:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected a JSON object")
    return values


def _local(path: str, key: str) -> Path | None:
    """Return the folder, or None for a name on the hub."""
    if Path(path).is_dir():
        return Path(path)
    if Path(path).is_absolute() or Path(path).exists():
        raise InputError(f"{key}: {path} is not a folder")
    return None


def _download(name: str, key: str, patterns: list[str], commit: str | None = None) -> Path:
    """Download into a folder that is named for the commit. The first pattern must be the name of a config."""
    try:
        commit = commit or _commit_of(name, patterns[0])
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns, tqdm_class=_LateBar))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{key}: {name} is not a folder, and fetching it from the hub failed: {cause}") from error


def _commit_of(name: str, file: str) -> str | None:
    """Return the commit that has this file. A mirror may name a newer one for `main` than it has files of."""
    try:
        return Path(hf_hub_download(name, file, tqdm_class=_LateBar)).parent.name
    except EntryNotFoundError:  # its other files then show what it is, such as an adapter
        return None


class _LateBar(tqdm):
    """A progress bar that shows only for a download that takes a while, and not for files that are cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2.0})

    def update(self, n: float | None = 1) -> Any:
        heartbeat.beat()
        return super().update(n)

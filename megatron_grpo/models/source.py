"""Open a Hugging Face model, by name or folder, and read slices of its tensors."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import EMBEDDING, HEAD, Architecture
from megatron_grpo.models.families import find_family
from megatron_grpo.parallel import heartbeat

_DESCRIPTION_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_INDEX = "model.safetensors.index.json"


class _LateBar(tqdm):
    """Shows only for a download that takes a while, and not for files that are cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2.0})

    def update(self, n: float | None = 1) -> Any:
        heartbeat.beat()
        return super().update(n)


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    architecture: Architecture

    def read(self, name: str, region: tuple[slice, ...]) -> torch.Tensor:
        """Only `region` is read. The file is closed again, so that its pages do not pile up in this process."""
        heartbeat.beat()
        with safe_open(self.files[name], "pt") as file:
            return file.get_slice(name)[region]

    @cached_property
    def files(self) -> dict[str, Path]:
        """The file of each tensor. Raises unless the tensors are those that the config describes."""
        files: dict[str, Path] = {}
        expected = self.architecture.shapes()
        for path in self._weight_files():
            try:
                with safe_open(path, "pt") as file:
                    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path}: cannot read the weights: {error}") from error
            for name, shape in shapes.items():
                if name in expected and shape != expected[name]:
                    raise InputError(f"{path}: {name} has shape {shape}, but config.json implies {expected[name]}")
                # Older checkpoints also store a tied head and the rotary frequencies.
                if name not in expected and name != HEAD and not name.endswith("rotary_emb.inv_freq"):
                    raise InputError(f"{path}: {name} is no part of the model that config.json describes")
                files[name] = path
        if missing := [name for name in expected if name not in files]:
            raise InputError(f"{self.folder}: the weights lack {missing[0]} ({len(missing)} missing in all)")
        if self.architecture.tied and HEAD in files:
            with safe_open(files[HEAD], "pt") as head, safe_open(files[EMBEDDING], "pt") as embedding:
                # The first rows are enough to tell a copy from a head that was trained apart.
                if not torch.equal(head.get_slice(HEAD)[:256], embedding.get_slice(EMBEDDING)[:256]):
                    raise InputError(f"{self.folder}: {HEAD} differs from the embedding; set tie_word_embeddings false")
        return files

    def _weight_files(self) -> list[Path]:
        if (single := self.folder / "model.safetensors").is_file():
            return [single]
        if (self.folder / _INDEX).is_file():
            names = _read_json(self.folder / _INDEX).get("weight_map", {}).values()
            return [self.folder / name for name in sorted(set(names))]
        raise InputError(f"{self.folder} has neither model.safetensors nor {_INDEX}; only safetensors are read")


def open_model(path: str, weights: bool = True) -> ModelSource:
    """Without `weights`, they are neither downloaded nor checked."""
    folder = _locate(path, weights)
    source = ModelSource(folder, _read_architecture(folder))
    if weights:
        _ = source.files
    return source


def resolve_dtype(requested: str, device: torch.device) -> torch.dtype:
    if requested == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[requested]


def _locate(path: str, weights: bool) -> Path:
    if Path(path).is_dir():
        return Path(path)
    if Path(path).is_absolute() or Path(path).exists():
        raise InputError(f"model.path: {path} is not a folder")
    patterns = _DESCRIPTION_FILES + ["model*.safetensors"] * weights
    try:
        return Path(snapshot_download(path, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_LateBar))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.path: {path} is not a folder, and fetching it from the hub failed: {cause}") from error


def _read_architecture(folder: Path) -> Architecture:
    from transformers import AutoConfig

    path = folder / "config.json"
    if not path.exists() and ((folder / "checkpoint.json").exists() or (folder / "run.json").exists()):
        raise InputError(
            f"model.path: {folder} is a run or a checkpoint, not a model; give a finished run's model folder, "
            "or make one with `megatron-grpo export`"
        )
    model_type = _read_json(path).get("model_type")
    try:
        describe = find_family(model_type)
        return describe(AutoConfig.from_pretrained(folder))
    except Exception as error:  # transformers rejects fields with exceptions of many types
        raise InputError(f"{path}: {error}") from error


def _read_json(path: Path) -> dict:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected a JSON object")
    return values

"""Open a Hugging Face model, by name or folder, and read slices of its tensors."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.families import find_family, load_config
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.rope import check_rope_fields
from megatron_grpo.models.storage.files import ADAPTER_CONFIG, MERGED_KEY, locate, read_json, weight_files
from megatron_grpo.models.storage.quantized import stated_format
from megatron_grpo.models.storage.stored import StoredWeights, find_weights
from megatron_grpo.models.storage.tensor_files import Region, StoredTensor

logger = logging.getLogger(__name__)

_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "*.pth", "*.gguf")
_COMPARED_ELEMENTS = 1 << 24  # at a time


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    architecture: Architecture
    adapter: Adapter | None = None  # set if an adapter is trained in place of the weights
    described_in: Path | None = None  # a folder like its own, without weights, that has its adapter's tokenizer
    quantize: str = "none"  # the `model.quantize` that it was opened with
    linked_to: Path | None = None  # where its files are, if `folder` has only links and another config.json

    @property
    def home(self) -> Path:
        """The folder that the user gave, or that the hub's name stands for."""
        return self.linked_to or self.folder

    @property
    def description(self) -> Path:
        """The folder with its config, its tokenizer and its chat template."""
        return self.described_in or self.folder

    def read(self, name: str, region: Region = ()) -> torch.Tensor:
        if self.adapter and name in self.adapter.shapes:
            return self.adapter.initial(name)[region]
        return (self.weights.tensors.get(name) or self.weights.carried[name]).read(region)

    @cached_property
    def weights(self) -> StoredWeights:
        return find_weights(self.folder, self.architecture)

    @property
    def files(self) -> dict[str, Path]:
        """The file of each stored tensor."""
        return self.weights.files

    @property
    def has_weights(self) -> bool:
        """Whether all files of the weights are on disk."""
        return all(path.is_file() for path in weight_files(self.folder))

    @property
    def constants(self) -> dict[str, StoredTensor]:
        return {name: self.weights.tensors[name] for name in self.architecture.constants()}

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        return read_json(self.folder / "config.json").get("quantization_config")

    @property
    def is_quantized(self) -> bool:
        """Whether its files are."""
        return bool(self.quantization_config)

    @property
    def has_plain_names(self) -> bool:
        """Whether its files hold what an export does, and at most a tied head besides."""
        exported, head = self.architecture.streamed() | self.weights.carried, {self.architecture.names.head}
        return self.files.keys() - head == exported.keys() - head


def open_model(path: str, weights: bool = True, audit: bool = True, key: str = "model.path") -> ModelSource:
    """Open a model. Without `weights`, they are not downloaded, but those that are on disk are still checked.

    One rank's `audit` is enough: it reads tensors, and warns. `key` is the setting that errors name.
    """
    folder = locate(path, weights, key)
    source = ModelSource(folder, _read_architecture(folder, key))
    # A download may be unfinished, but what lies in the user's own folder is all that there will be.
    weights = weights or source.has_weights or (Path(path).is_dir() and _holds_some_weights(folder))
    if weights:
        _ = source.weights
    if audit:
        audit_model(source)
    return source


def audit_model(source: ModelSource) -> None:
    """Refuse, or warn of, a folder that would load as another model than its maker may have meant."""
    folder = source.folder
    if source.adapter and source.adapter.stored:
        for name in source.adapter.shapes:
            source.adapter.stored(name)  # it refuses values that are not finite
        for warning in source.adapter.warnings:
            logger.warning("%s", warning)
        if source.described_in:
            logger.info("the tokenizer, chat template and EOS that lora.path has replace those of model.path")
    if (folder / ADAPTER_CONFIG).exists() and not (source.adapter and source.adapter.folder == source.home):
        logger.warning(
            "%s holds a PEFT adapter (%s), which is not applied: only the base weights are loaded. "
            "To start from the adapted model, set lora.path, or save it after merge_and_unload()",
            folder,
            ADAPTER_CONFIG,
        )
    fields = read_json(path := folder / "config.json")
    fields = fields.get("text_config") or fields
    if not fields.get("is_causal", True):
        raise InputError(f"{path}: is_causal is off, so tokens would attend to later ones; that is not supported")
    model = source.architecture
    if model.ropes:  # of two kinds, the fields describe the one that reaches further
        check_rope_fields(fields, max(model.ropes, key=lambda rope: rope.theta), path)
    if not source.has_weights:
        return
    for stored in (source.weights.tensors | source.weights.carried).values():
        if not stored.is_float:
            raise InputError(
                f"{stored.path}: {stored.key} holds integers ({stored.dtype}); train from the unquantized model"
            )
    settings = source.quantization_config
    if settings and source.quantize == "nf4" and (kind := stated_format(settings).name) != "nf4":
        logger.warning(
            "model.quantize: %s is in %s, and nf4 rounds it again; `stored` would keep it as it is", folder, kind
        )
    if source.quantize == "nf4" and read_json(path).get(MERGED_KEY):
        logger.warning(
            "model.quantize: %s has an adapter merged in, whose change nf4 can round away. To keep it, set "
            "model.quantize=none, or give its base as model.path and the adapter as lora.path",
            source.home,
        )
    if unused := source.weights.unused:
        logger.warning("%s: %d stored tensor(s) are neither loaded nor exported: %s", folder, len(unused), unused[:5])
    if model.tied and model.names.head in source.weights.tensors and not _head_is_the_embedding(source):
        raise InputError(
            f"{folder}: {model.names.head} differs from the embedding; set tie_word_embeddings to false in "
            "config.json, which gives the logits that transformers computes"
        )


def resolve_dtype(requested: str, device: torch.device) -> torch.dtype:
    if requested == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[requested]


def _holds_some_weights(folder: Path) -> bool:
    return any(path for pattern in _WEIGHT_PATTERNS for path in folder.glob(pattern))


def _head_is_the_embedding(source: ModelSource) -> bool:
    model = source.architecture
    rows = max(1, _COMPARED_ELEMENTS // model.hidden_size)
    blocks = ((slice(first, first + rows),) for first in range(0, model.vocab_size, rows))
    return all(torch.equal(source.read(model.names.head, at), source.read(model.embedding_name, at)) for at in blocks)


def _read_architecture(folder: Path, key: str) -> Architecture:
    path = folder / "config.json"
    if not path.exists() and ((folder / "checkpoint.json").exists() or (folder / "run.json").exists()):
        raise InputError(
            f"{key}: {folder} is a run or a checkpoint, not a model; give a finished run's model folder, "
            "or make one with `megatron-grpo export`"
        )
    if not path.exists() and (folder / ADAPTER_CONFIG).exists():
        advice = "give it as lora.path beside its base model, or " if key == "model.path" else ""
        raise InputError(f"{key}: {folder} is a PEFT adapter, not a model; {advice}save it after merge_and_unload()")
    fields = read_json(path)
    try:
        describe = find_family(fields.get("model_type"))
        if settings := fields.get("quantization_config"):
            stated_format(settings)
        return describe(load_config(folder))
    except Exception as error:  # transformers rejects fields with exceptions of many types
        raise InputError(f"{path}: {error}") from error

"""Find each of a model's tensors in its files, under any name and in any form that transformers loads."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.storage.files import read_json, weight_files
from megatron_grpo.models.storage.four_bits import NF4, QuantizedAsRead
from megatron_grpo.models.storage.quantized import with_scales
from megatron_grpo.models.storage.tensor_files import StoredTensor, Unstacked, list_tensors

# transformers adds or removes a `model.`, and a `language_model.` beside a vision tower.
_TEXT_MODEL = re.compile(
    r"(?:(?:language_|text_)?model\.){0,3}((?:layers|embed_tokens\w*|per_layer_\w+|norm|lm_head)\..*)"
)
_FUSED_EXPERTS = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)")
# transformers skips these too, but a model is not what its maker meant without a layer, a bias or a scale.
_PARAMETER = re.compile(r".*\.\w*(weight|bias|scale|proj)\w*")
_BUFFER = re.compile(r".*(rotary_emb\.\w+|\._extra_state|attn\.(masked_)?bias|\.position_ids)")


@dataclass(frozen=True)
class StoredWeights:
    tensors: dict[str, StoredTensor]  # by the names of `Architecture.streamed`; a tied model may have a head as well
    carried: dict[str, StoredTensor]  # parts that are exported and never trained, such as a frozen vision tower
    files: dict[str, Path]  # by each name that the files use
    unused: list[str]  # apart from buffers that follow from the config


def find_weights(folder: Path, model: Architecture) -> StoredWeights:
    """Find each tensor in the files, and raise unless they are those that the config describes."""
    needed, head = model.streamed(), model.names.head
    expected = needed | {head: (model.vocab_size, model.hidden_size)}
    entries = {entry.key: entry for entry in _entries(folder)}  # of two with one name, transformers takes the later
    tensors: dict[str, StoredTensor] = {}
    carried, unused = {}, []
    for key, entry in with_scales(entries, read_json(folder / "config.json").get("quantization_config")).items():
        for name, stored in _unfused(_our_name(key, model), entry, model, expected):
            if name in tensors:
                raise InputError(f"{entry.path}: {entry.key} and {tensors[name].key} both hold {name}; remove one")
            if name in expected:
                stored.require_shape(expected[name])
                tensors[name] = stored
            elif _BUFFER.fullmatch(name):
                continue
            elif model.carries(name):
                carried[name] = stored
            else:
                _require_not_a_parameter(name, entry)
                unused.append(entry.key)
    if model.tied and model.embedding_name not in tensors and head in tensors:
        tensors[model.embedding_name] = tensors.pop(head)
    if missing := [name for name in needed if name not in tensors]:
        hint = f"; they hold {unused[0]}, which the model has no use for" if unused else ""
        raise InputError(f"{folder}: the weights lack {missing[0]} ({len(missing)} missing in all){hint}")
    if model.quantization and model.quantization.format.name == NF4.name:
        for name in model.quantization.tensors:
            if not (kind := tensors[name].format) or kind.name != NF4.name:
                tensors[name] = QuantizedAsRead.of(tensors[name])
    return StoredWeights(tensors, carried, {key: entry.path for key, entry in entries.items()}, unused)


def _entries(folder: Path) -> Iterator[StoredTensor]:
    paths = weight_files(folder)
    if paths == [folder / "model.safetensors"] and not paths[0].is_file():
        raise InputError(
            f"{folder} has neither model.safetensors nor model.safetensors.index.json; only safetensors are read"
        )
    return list_tensors(paths)


def _our_name(key: str, model: Architecture) -> str:
    if not (match := _TEXT_MODEL.fullmatch(key)):
        return key
    return (
        model.names.head.partition("lm_head.")[0] if match[1].startswith("lm_head.") else model.names.trunk
    ) + match[1]


def _unfused(name: str, entry: StoredTensor, model: Architecture, expected: dict) -> Iterator[tuple[str, StoredTensor]]:
    """Yield the tensor or, where transformers has saved a layer's experts in two tensors, each expert's part."""
    match = _FUSED_EXPERTS.fullmatch(name)
    if not (model.experts and match and f"{match[1]}.0.down_proj.weight" in expected):
        yield name, entry
        return
    parts = ["down"] if match[2] == "down_proj" else ["gate", "up"]
    shape = rows, columns = expected[f"{match[1]}.0.{parts[0]}_proj.weight"]
    entry.require_shape((model.experts.count, len(parts) * rows, columns))
    for expert in range(model.experts.count):
        for index, part in enumerate(parts):
            stored = Unstacked(
                entry.path, entry.key, shape, entry.dtype, stack=entry, expert=expert, first_row=index * rows
            )
            yield f"{match[1]}.{expert}.{part}_proj.weight", stored


def _require_not_a_parameter(name: str, entry: StoredTensor) -> None:
    if ".lora_" in name or ".base_layer." in name:
        raise InputError(
            f"{entry.path}: {entry.key} belongs to a PEFT adapter; save the model after merge_and_unload()"
        )
    if _TEXT_MODEL.fullmatch(name) and _PARAMETER.fullmatch(name):
        raise InputError(
            f"{entry.path}: {entry.key} is no part of the model that config.json describes; correct config.json, "
            "or save the model again with transformers, which drops that tensor"
        )

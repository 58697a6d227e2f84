"""Which of a model's tensors stay quantized under `model.quantize`."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from megatron_grpo.models.architecture import Architecture, Quantization
from megatron_grpo.models.source import ModelSource
from megatron_grpo.models.storage.files import read_json
from megatron_grpo.models.storage.four_bits import NF4, QuantizedAsRead
from megatron_grpo.models.storage.quantized import stated_format
from megatron_grpo.models.weights import Role

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")


def with_quantization(source: ModelSource, setting: str) -> ModelSource:
    """Return the model as `model.quantize` has it."""
    if setting == "none":
        return source
    model, chosen = source.architecture, stored_quantization(source)
    if setting == "nf4":
        chosen = _in_nf4(model, chosen)
    if not chosen:
        raise InputError(
            f"model.quantize is stored, but {source.folder} holds no quantized weights; set it to nf4 or none"
        )
    if chosen.format.name in ("nf4", "fp4"):
        import_bitsandbytes()  # so that `check` finds it missing
    return replace(source, architecture=replace(model, quantization=chosen), quantize=setting)


def stored_quantization(source: ModelSource) -> Quantization | None:
    """Return what is quantized in the model's files. Without the weights' files, config.json tells."""
    if not (settings := source.quantization_config):
        return None
    return _in_files(source) if source.has_weights else _stated(source, settings)


def _stated(source: ModelSource, settings: dict[str, Any]) -> Quantization:
    """Return what a folder with this `quantization_config` is likely to hold."""
    model, form = source.architecture, stated_format(settings)
    spared = [pattern for key in _SKIP_LISTS if isinstance(settings.get(key), list) for pattern in settings[key]]
    modules = "|".join(".*".join(map(re.escape, str(pattern).split("*"))) for pattern in spared)
    skipped = re.compile(rf"(^|\.)({modules})(\.|$)")
    takes_experts = form.name not in ("nf4", "fp4") or _had_linear_experts(source)
    takes_others = form.name != "mxfp4"
    names = (name for name, is_expert in _matrices(model) if (takes_experts if is_expert else takes_others))
    return Quantization(form, frozenset(name for name in names if not skipped.search(name)))


def _had_linear_experts(source: ModelSource) -> bool:
    """bitsandbytes takes only linear layers. In transformers 4, experts were such, unless the hub stacks them."""
    version = str(read_json(source.folder / "config.json").get("transformers_version"))
    weights = (weight for layer in source.architecture.kinds for weight in layer.table.values())
    return version.startswith("4.") and not any(weight.stacked for weight in weights)


def _in_files(source: ModelSource) -> Quantization | None:
    read = source.weights.tensors.items()
    tensors = ((name, each.original if isinstance(each, QuantizedAsRead) else each) for name, each in read)
    formats = {name: stored.format for name, stored in tensors if stored.format}
    if not (kinds := set(formats.values())):
        return None
    if len(names := sorted({kind.name for kind in kinds})) > 1:
        raise InputError(f"model.quantize: {source.folder} mixes {' and '.join(names)} weights; set it to none")
    block = math.gcd(*(kind.block for kind in kinds))
    return Quantization(kinds.pop()._replace(block=block), frozenset(formats))


def _in_nf4(model: Architecture, stored: Quantization | None) -> Quantization:
    """In an NF4 folder, what its maker skipped stays plain. Experts do not, as transformers 5 cannot quantize them."""
    if not stored or stored.format.name != NF4.name:
        return Quantization(NF4, frozenset(name for name, _ in _matrices(model)))
    experts = {name for name, is_expert in _matrices(model) if is_expert}
    return Quantization(NF4._replace(block=math.gcd(NF4.block, stored.format.block)), stored.tensors | experts)


def _matrices(model: Architecture) -> Iterator[tuple[str, bool]]:
    """Yield the name of each matrix in the layers' products, but the routers', and whether it is an expert's."""
    for index, layer in enumerate(model.layers):
        for key, weight in layer.table.items():
            if weight.is_matrix and key != "router.weight":
                prefix = model.weight_prefix(index, weight)
                yield from ((prefix + section.name, weight.role is Role.EXPERT) for section in weight.sections)

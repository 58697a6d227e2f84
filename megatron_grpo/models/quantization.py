"""Which of a model's tensors stay quantized under `model.quantize`."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.layers.packed import Format
from megatron_grpo.models.architecture import Architecture, Quantization
from megatron_grpo.models.source import ModelSource
from megatron_grpo.models.storage.files import read_json
from megatron_grpo.models.weights import Role

NF4 = Format("nf4", 64)  # as `BitsAndBytesConfig(bnb_4bit_quant_type="nf4")` has it
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")


def with_quantization(source: ModelSource, setting: str) -> ModelSource:
    """Return the model as `model.quantize` has it. Without the weights' files, config.json tells what they hold."""
    if setting == "none":
        return source
    model = source.architecture
    settings = read_json(source.folder / "config.json").get("quantization_config")
    chosen = settings and _described(model, settings)
    if setting == "nf4":
        matrices = dict(_matrices(model))
        if chosen and chosen.format.name == "nf4":  # what its maker spared stays, but transformers spares all experts
            experts = {name for name, is_expert in matrices.items() if is_expert}
            chosen = Quantization(
                NF4._replace(block=math.gcd(NF4.block, chosen.format.block)), chosen.tensors | experts
            )
        else:
            chosen = Quantization(NF4, frozenset(matrices))
    if not chosen:
        raise InputError(
            f"model.quantize is stored, but {source.folder} is not a quantized checkpoint; set it to nf4 or none"
        )
    return replace(source, architecture=replace(model, quantization=chosen))


def _described(model: Architecture, settings: dict[str, Any]) -> Quantization:
    method = settings["quant_method"]
    form = Format("fp8", settings["weight_block_size"][1]) if method == "fp8" else Format("mxfp4", 32)
    spared = [pattern for key in _SKIP_LISTS for pattern in settings.get(key) or ()]
    modules = "|".join(".*".join(map(re.escape, pattern.split("*"))) for pattern in spared)
    skipped = re.compile(rf"(^|\.)({modules})(\.|$)")
    names = (name for name, is_expert in _matrices(model) if is_expert or method != "mxfp4")
    return Quantization(form, frozenset(name for name in names if not skipped.search(name)))


def _matrices(model: Architecture) -> Iterator[tuple[str, bool]]:
    """Yield the name of each matrix in the layers' products, but the routers', and whether it is an expert's."""
    for index, layer in enumerate(model.layers):
        for key, weight in layer.table.items():
            if weight.is_matrix and key != "router.weight":
                prefix = model.weight_prefix(index, weight)
                yield from ((prefix + section.name, weight.role is Role.EXPERT) for section in weight.sections)

"""Between an adapter's tensors and PEFT's adapter_model.safetensors.

The two differ in the experts. PEFT flattens a stack, and nests one wrapper in the other if a layer has both.
Adapters from transformers 4 have a pair for each expert's gate_proj, up_proj and down_proj instead, and
those from before PEFT 0.19.1 may be transposed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.lora.adapter import Adapter, LoraSize, Read
from megatron_grpo.models.lora.peft_config import MERGE_ADVICE, PeftConfig, read_peft_config
from megatron_grpo.models.lora.projections import DOWN, GATE_UP, Projection, all_projections
from megatron_grpo.models.storage.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from megatron_grpo.models.storage.tensor_files import StoredTensor, list_tensors

_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])\.weight")
_IN_LAYERS = re.compile(r"((?:(?:language_|text_)?model\.){0,3})(layers\.\d+\.)(.*)")
_EXPERTS = re.compile(r"((?:mlp\.)?experts)(?:(\.base_layer)|\.(\d+)\.(gate|up|down)_proj)?")
_TOWER = re.compile("vis|audio")


@dataclass(frozen=True)
class _Module:
    """One pair in the file."""

    name: str  # the name that PEFT matches its patterns against
    factors: Mapping[str, StoredTensor]  # "A" and "B"

    def require_shapes(self, rank: int, inputs: int, outputs: int) -> None:
        for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            if (stored := self.factors[letter]).shape != shape:
                raise InputError(
                    f"{stored.path}: {stored.key} has shape {stored.shape}, but the model and {ADAPTER_CONFIG} imply "
                    f"{shape}; is the adapter for another model?"
                )

    def read(self, letter: str) -> torch.Tensor:
        stored = self.factors[letter]
        if not (stored.is_float and (tensor := stored.read()).isfinite().all()):
            raise InputError(f"{stored.path}: {stored.key} does not hold finite floating-point numbers")
        return tensor


def peft_tensors(adapter: Adapter, read: Read, trunk: str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors as PEFT stores them. `trunk` is one of `TensorNames.modules`, by default the first."""
    for index, pair in adapter.pairs():
        prefix, name = adapter.model.layer_prefix(index), pair.projection.name
        a, b = read(prefix + pair.a_name), read(prefix + pair.b_name)
        if pair.projection.experts:
            name, _, matrix = name.rpartition(".")
            name += ".base_layer" if matrix == GATE_UP and f"layers.{index}.{name}.{DOWN}" in adapter.sizes else ""
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        module = f"{_WRAPPER}{trunk or adapter.model.names.modules[0]}layers.{index}.{name}"
        for letter, factor in (("A", a), ("B", b)):
            yield f"{module}.lora_{letter}.weight", factor.clone(memory_format=torch.contiguous_format)


def open_peft(folder: Path, model: Architecture) -> Adapter:
    config, projections = read_peft_config(folder / ADAPTER_CONFIG), all_projections(model)
    if not (path := folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"lora.path: {folder} has no {ADAPTER_WEIGHTS}; only safetensors are read")
    modules = _list_modules(path)
    found: dict[str, dict[tuple[int, str] | None, _Module]] = defaultdict(dict)
    for name, factors in modules.items():
        trunk, layer, inner = match.groups() if (match := _IN_LAYERS.fullmatch(name)) else ("", "", name)
        inner, part = _projection_name(
            inner, f"{name}.base_layer" not in modules and config.targets(f"{name}.gate_up_proj")
        )
        if projection := projections.get(layer + inner):
            is_parameter = projection.is_router and config.targets(f"{name}.weight")
            matched = name if part else trunk + layer + inner + (".weight" if is_parameter else "")
            found[layer + inner][part] = _Module(matched, factors)
        elif match or not _TOWER.search(name) or factors["B"].read().any():  # all-linear wraps unused towers too
            raise InputError(
                f"{path}: it adapts {name}, which is none of the projections in the model's layers. " + MERGE_ADVICE
            )
    if not found:
        raise InputError(f"{path} adapts nothing in the model's layers")
    sizes: dict[str, LoraSize] = {}
    readers: dict[str, Callable[[], torch.Tensor]] = {}
    stacks = [(projections[key], parts[None]) for key, parts in found.items() if None in parts]
    stacks = [(projection, module) for projection, module in stacks if projection.experts]
    single_pair = partial(_single_pair, is_transposed=bool(stacks) and _are_transposed(stacks, config, folder))
    for key, projection in projections.items():
        if parts := found.get(key):
            sizes[key], read = (single_pair if None in parts else _by_expert)(projection, parts, config)
            readers |= {f"{model.names.trunk}{key}.lora_{letter}.weight": partial(read, letter) for letter in "AB"}
    dropout = f"{folder}: lora_dropout is ignored, as with dropout an update would depend on the batching"
    warnings = (dropout,) if config.lora_dropout else ()
    return Adapter(model, sizes, config.use_rslora, lambda name: readers[name](), folder=folder, warnings=warnings)


def _list_modules(path: Path) -> dict[str, dict[str, StoredTensor]]:
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for stored in list_tensors([path]):
        if not (match := _FACTOR.fullmatch(stored.key)):
            raise InputError(f"{path}: {stored.key} is not the A or B of a layer's projection. {MERGE_ADVICE}")
        modules[match[1]][match[2]] = stored
    for name, factors in modules.items():
        if len(factors) < 2:
            raise InputError(f"{path}: {name} has only one of lora_A and lora_B")
    return dict(modules)


def _projection_name(module: str, wraps_gate_up: bool) -> tuple[str, tuple[int, str] | None]:
    """Return the projection's name and, if the pair is for one expert, which expert and which of its matrices."""
    if not (match := _EXPERTS.fullmatch(module)):
        return module, None
    prefix, is_wrapped, expert, matrix = match.groups()
    if expert:
        return f"{prefix}.{DOWN if matrix == 'down' else GATE_UP}", (int(expert), matrix)
    return f"{prefix}.{GATE_UP if is_wrapped or wraps_gate_up else DOWN}", None


_Parts = Mapping[tuple[int, str] | None, _Module]
_Opened = tuple[LoraSize, Callable[[str], torch.Tensor]]  # the function reads "A" or "B"


def _are_transposed(stacks: list[tuple[Projection, _Module]], config: PeftConfig, folder: Path) -> bool:
    """Whether the experts' pairs multiply to [inputs, outputs]. Any matrix that is not square shows it."""
    for projection, module in stacks:
        if projection.inputs != projection.outputs:
            return module.factors["A"].shape[-1:] == (projection.outputs,)
    if (is_transposed := config.transposes_experts(stacks[0][0].is_stored_inputs_first)) is None:
        raise InputError(
            f"{folder / ADAPTER_CONFIG}: its peft_version does not tell which way round the experts' square matrices "
            f"are, as PEFT changed that in 0.19.0 and 0.19.1. {MERGE_ADVICE}"
        )
    return is_transposed


def _single_pair(projection: Projection, parts: _Parts, config: PeftConfig, is_transposed: bool) -> _Opened:
    module, experts = parts[None], projection.experts
    size, sides = config.size_of(module.name), (projection.inputs, projection.outputs)
    module.require_shapes(size.rank * (experts or 1), *(sides[::-1] if experts and is_transposed else sides))

    def unflattened(letter: str) -> torch.Tensor:
        flat = module.read(letter)
        return flat.unflatten(0, (experts, -1)) if letter == "A" else flat.unflatten(1, (-1, experts)).permute(2, 0, 1)

    def transposed(letter: str) -> torch.Tensor:
        return unflattened("B" if letter == "A" else "A").mT

    return size, (transposed if is_transposed else unflattened) if experts else module.read


def _by_expert(projection: Projection, parts: _Parts, config: PeftConfig) -> _Opened:
    """Join the experts' pairs as PEFT does: gate and up become one pair of twice the rank, with a block-diagonal B."""
    matrices = ["gate", "up"] if projection.name.endswith(GATE_UP) else ["down"]
    sizes, example = {config.size_of(module.name) for module in parts.values()}, next(iter(parts.values()))
    wanted = {(expert, matrix) for expert in range(projection.experts) for matrix in matrices}
    if len(sizes) > 1 or parts.keys() != wanted or len(projection.section_widths) != len(matrices):
        raise InputError(
            f"{example.factors['A'].path}: beside {example.name}, each of the layer's {projection.experts} experts "
            f"needs a {'_proj and an '.join(matrices)}_proj of the same rank and alpha"
        )
    ((rank, alpha),) = sizes
    for module in parts.values():
        module.require_shapes(rank, projection.inputs, projection.section_widths[0])

    def stacked(letter: str) -> torch.Tensor:
        experts = ([parts[expert, matrix].read(letter) for matrix in matrices] for expert in range(projection.experts))
        return torch.stack([torch.cat(each) if letter == "A" else torch.block_diag(*each) for each in experts])

    return LoraSize(rank * len(matrices), alpha * len(matrices) ** (0.5 if config.use_rslora else 1)), stacked

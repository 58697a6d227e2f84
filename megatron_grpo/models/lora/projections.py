"""The matrices of a layer that can have an A and a B, found in its table and named as transformers names them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.config.sections.lora import ALL_LINEAR
from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.layers import Layer
from megatron_grpo.models.weights import Role, Weight

GATE_UP, DOWN = "gate_up_proj", "down_proj"  # an expert's two, after `Experts.prefix`


@dataclass(frozen=True)
class Projection:
    name: str  # within the layer
    module: str  # of the layer's table
    role: Role  # how TP treats it. Expert TP treats an expert's two as a column and a row layer
    inputs: int
    section_widths: tuple[int, ...]  # of its outputs. A rank that has a part of them has that part of each section
    first_output: int = 0  # where its outputs start among its module's
    experts: int = 0
    is_stored_inputs_first: bool = False  # transformers holds the experts as [experts, inputs, outputs]

    @property
    def outputs(self) -> int:
        return sum(self.section_widths)

    @property
    def is_router(self) -> bool:
        return self.module == "router"


@cache
def projections_of(layer: Layer) -> dict[str, Projection]:
    """Return the layer's projections by name, in the order of use."""
    weights = ((key, weight) for key, weight in layer.table.items() if not weight.in_trunk)
    modules = ((key.removesuffix(".weight"), weight) for key, weight in weights if key.endswith(".weight"))
    return {each.name: each for module, weight in modules for each in _projections(layer, module, weight)}


def all_projections(model: Architecture) -> dict[str, Projection]:
    """Return the projections of all layers, by `layers.N.` and the name."""
    layers = enumerate(map(projections_of, model.layers))
    return {f"layers.{index}.{name}": each for index, layer in layers for name, each in layer.items()}


def select(model: Architecture, targets: str | Sequence[str]) -> list[str]:
    """The keys of `all_projections` that end in one of the targets, as in PEFT."""
    known = all_projections(model)
    chosen: set[str] = set()
    for target in (targets := [targets] if isinstance(targets, str) else targets):
        if target == ALL_LINEAR:
            chosen |= {key for key, projection in known.items() if not projection.is_router}
        elif matches := {key for key in known if _is_named(model.names.modules[0] + key, target, targets)}:
            chosen |= matches
        else:
            names = list(dict.fromkeys(key.rpartition(".")[2] for key in known))
            raise InputError(
                f"lora.targets: {target!r} is none of the projections in the model's layers, which are "
                f"{', '.join(names)}{did_you_mean(target, names)}"
            )
    return [key for key in known if key in chosen]


def _is_named(name: str, target: str, targets: Sequence[str]) -> bool:
    halves = {"gate_proj", "up_proj"}
    if name.endswith(f".experts.{GATE_UP}") and target in halves:
        if halves - set(targets):
            raise InputError(
                f"lora.targets: an expert's gate_proj and up_proj are one projection, so {target} needs the other too"
            )
        return True
    return f".{name}".endswith(f".{target}")


def _projections(layer: Layer, module: str, weight: Weight) -> Iterator[Projection]:
    if weight.role is Role.EXPERT:
        hidden, experts = layer.hidden_size, layer.experts
        assert experts
        width, stack = experts.width, (0, experts.count, experts.is_stored_inputs_first)
        if module == "experts_down":
            yield Projection(f"{experts.prefix}.{DOWN}", module, Role.ROW, width, (hidden,), *stack)
        else:  # gpt-oss's stack has gates and ups by turns, in one section
            halves = (2 * width,) if len(weight.sections) == 1 else (width, width)
            yield Projection(f"{experts.prefix}.{GATE_UP}", module, Role.COLUMN, hidden, halves, *stack)
    elif len(weight.sections[0].shape) == 2:
        first = 0
        for name, group in groupby(weight.sections, lambda section: section.name):
            sections = list(group)
            outputs, inputs = sections[0].shape
            lengths = (outputs,) if weight.dim else tuple(section.length for section in sections)
            yield Projection(name.removesuffix(".weight"), module, weight.role, inputs, lengths, first)
            first += outputs

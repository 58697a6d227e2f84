"""An adapter: its tensors, how ranks share them, and what they add to the model's.

A projection's A is [rank, inputs] and its B is [outputs, rank]. Those of a layer's experts are stacked.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.layers import Layer
from megatron_grpo.models.lora.projections import Projection, projections_of
from megatron_grpo.models.sharding import Shard, layer_shard
from megatron_grpo.models.weights import Role, Shape, Table, TensorSection, Weight
from megatron_grpo.parallel.layout import Layout

Read = Callable[[str], torch.Tensor]  # by the names of `Adapter.shapes`


class LoraSize(NamedTuple):
    rank: int
    alpha: float


@dataclass(frozen=True)
class LoraPair:
    """The A and the B of one projection."""

    projection: Projection
    rank: int
    scale: float

    @property
    def a_name(self) -> str:
        return f"{self.projection.name}.lora_A.weight"

    @property
    def b_name(self) -> str:
        return f"{self.projection.name}.lora_B.weight"

    @property
    def shapes(self) -> dict[str, Shape]:
        projection = self.projection
        stack = (projection.experts,) if projection.experts else ()
        return {
            self.a_name: (*stack, self.rank, projection.inputs),
            self.b_name: (*stack, projection.outputs, self.rank),
        }


@dataclass(frozen=True)
class LayerAdapter:
    pairs: tuple[LoraPair, ...]

    @cached_property
    def by_module(self) -> dict[str, list[LoraPair]]:
        modules = defaultdict(list)
        for pair in self.pairs:
            modules[pair.projection.module].append(pair)
        return dict(modules)

    @cached_property
    def table(self) -> Table:
        """For a module, `<module>_a` has all its As, so that its input is read once. `<module>_b<i>` has one B."""
        table = {}
        for module, pairs in self.by_module.items():
            table[f"{module}_a.weight"] = _joined_as(pairs)
            table |= {f"{module}_b{index}.weight": _b(pair) for index, pair in enumerate(pairs)}
        return table


class WeightDelta(NamedTuple):
    """What an adapter adds to one of the model's tensors."""

    a_name: str
    b_name: str
    scale: float
    expert: int | None = None  # the expert that the tensor belongs to
    rows: slice = slice(None)  # of that expert's B
    is_transposed: bool = False  # the tensor is [experts, inputs, outputs]

    def factors(self, read: Read) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two matrices whose product, times `scale`, is the change."""
        a, b = read(self.a_name), read(self.b_name)
        if self.expert is not None:
            return b[self.expert, self.rows], a[self.expert]
        return (a.mT, b.mT) if self.is_transposed else (b, a)


@dataclass(frozen=True, eq=False)
class Adapter:
    model: Architecture
    sizes: Mapping[str, LoraSize]  # by the keys of `all_projections`
    rslora: bool = False  # the scale is alpha ÷ √rank
    stored: Read | None = None  # what it starts from. Without it, each A is drawn and each B is 0
    seed: int = 0
    folder: Path | None = None  # of the PEFT adapter that it was read from
    warnings: tuple[str, ...] = ()  # to be logged about that folder

    def __str__(self) -> str:
        kinds = dict.fromkeys(key.rpartition(".")[2] for key in self.sizes)
        ranks = " and ".join(map(str, sorted({size.rank for size in self.sizes.values()})))
        return f"{self.parameter_count:,} trained parameters, of rank {ranks}, on {', '.join(kinds)}"

    @cached_property
    def layers(self) -> list[LayerAdapter]:
        def pairs(index: int, layer: Layer) -> Iterator[LoraPair]:
            for name, projection in projections_of(layer).items():
                if size := self.sizes.get(f"layers.{index}.{name}"):
                    divisor = math.sqrt(size.rank) if self.rslora else size.rank
                    yield LoraPair(projection, size.rank, size.alpha / divisor)

        return [LayerAdapter(tuple(pairs(index, layer))) for index, layer in enumerate(self.model.layers)]

    def pairs(self) -> Iterator[tuple[int, LoraPair]]:
        """Each pair, with the index of its layer."""
        return ((index, pair) for index, layer in enumerate(self.layers) for pair in layer.pairs)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        prefix = self.model.layer_prefix
        return {prefix(index) + name: shape for index, pair in self.pairs() for name, shape in pair.shapes.items()}

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def scales(self) -> dict[str, float]:
        """The scale of each pair, by the name of its B."""
        return {self.model.layer_prefix(index) + pair.b_name: pair.scale for index, pair in self.pairs()}

    @cached_property
    def changes(self) -> dict[str, WeightDelta]:
        """What the adapter adds to each of the model's tensors, by that tensor's name."""
        changes = {}
        for index, pair in self.pairs():
            prefix, projection = self.model.layer_prefix(index), pair.projection
            names = prefix + pair.a_name, prefix + pair.b_name
            change = WeightDelta(*names, pair.scale, is_transposed=projection.is_stored_inputs_first)
            weight = self.model.layers[index].table[f"{projection.module}.weight"]
            if not projection.experts or weight.stacked:
                changes[prefix + projection.name + ("" if weight.stacked else ".weight")] = change
                continue
            for place, section in enumerate(weight.sections):
                first = place % len(projection.section_widths) * section.shape[0]
                rows = slice(first, first + section.shape[0])
                changes[prefix + section.name] = change._replace(expert=section.expert, rows=rows)
        return changes

    def initial(self, name: str) -> torch.Tensor:
        """Return the tensor's starting value, which is the same on every rank. A new A is drawn as PEFT draws it."""
        if self.stored:
            return self.stored(name)
        tensor = torch.zeros(self.shapes[name])
        if name.endswith("lora_A.weight"):
            bound, seed = tensor.shape[-1] ** -0.5, zlib.crc32(f"{self.seed} {name}".encode())
            tensor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
        return tensor

    def shard_of(self, parameter: str, layout: Layout, rank: int) -> Shard:
        _, number, key = parameter.split(".", 2)
        return layer_shard(self.layers[int(number)].table[key], self.model, int(number), layout, rank)


def _joined_as(pairs: list[LoraPair]) -> Weight:
    """Join a module's As into one weight. TP splits an A where it splits the projection's inputs."""
    projection, shapes = pairs[0].projection, {pair.a_name: pair.shapes[pair.a_name] for pair in pairs}
    is_split = projection.role is Role.ROW
    if projection.experts:
        role, dim = (Role.EXPERT, 2) if is_split else (Role.EVERY_SLICE, 1)
        return replace(Weight.of(role, shapes, dim), stacked=True)
    return Weight.of(Role.ROW, shapes, 1) if is_split else Weight.of(Role.WHOLE, shapes, 0)


def _b(pair: LoraPair) -> Weight:
    """Describe a B as a weight. TP splits it where it splits the projection's outputs."""
    projection, shape = pair.projection, pair.shapes[pair.b_name]
    lengths, is_split = projection.section_widths, projection.role is Role.COLUMN
    sections = tuple(
        TensorSection(pair.b_name, shape, sum(lengths[:index]), length) for index, length in enumerate(lengths)
    )
    if projection.experts:
        return Weight(Role.EXPERT if is_split else Role.EVERY_SLICE, sections, dim=1, stacked=True)
    return Weight(Role.COLUMN if is_split else Role.WHOLE, sections)

"""The entries of a table of weights: which Hugging Face tensors make up a parameter, and how ranks share it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Self

Shape = tuple[int, ...]


class Role(Enum):
    COLUMN = auto()  # a linear layer whose outputs TP splits. It reads all tokens
    ROW = auto()  # a linear layer whose inputs TP splits. Its result is summed over the ranks
    WHOLE = auto()  # on every rank. Under SP it meets only that rank's tokens
    BY_HEAD = auto()  # values for each head, which TP splits
    EVERY_HEAD = auto()  # on every rank, where it meets only that rank's heads
    EXPERT = auto()  # EP shards the experts, and expert TP splits each
    EVERY_SLICE = auto()  # EP shards the experts. Each expert TP rank has them whole, and they meet only its slice

    @property
    def is_expert_sharded(self) -> bool:
        return self in (Role.EXPERT, Role.EVERY_SLICE)


class TensorSection(NamedTuple):
    """`length` consecutive entries of the tensor `name`, along the weight's `dim`."""

    name: str
    shape: Shape  # of the whole tensor
    start: int
    length: int
    expert: int | None = None


@dataclass(frozen=True)
class Weight:
    """A parameter, whose sections lie end to end along `dim`. A rank that holds a part holds that part of each."""

    role: Role
    sections: tuple[TensorSection, ...]
    dim: int = 0
    stacked: bool = False  # the tensors' first dimension counts experts
    in_trunk: bool = False  # their names are those within the whole model's trunk, and not within the layer

    @classmethod
    def of(cls, role: Role, shapes: Mapping[str, Shape], dim: int = 0) -> Self:
        """Join whole tensors into one weight."""
        return cls(role, tuple(TensorSection(name, shape, 0, shape[dim]) for name, shape in shapes.items()), dim)

    @cached_property
    def size(self) -> int:
        return sum(math.prod(section.shape) // section.shape[self.dim] * section.length for section in self.sections)

    @property
    def is_matrix(self) -> bool:
        """Whether it is the weight of a linear layer, or of experts."""
        return self.role is not Role.BY_HEAD and len(self.sections[0].shape) == 2 + self.stacked

    @cached_property
    def most_parts(self) -> int:
        """The most ranks that it can be split over; any divisor works too. It is 0 if it is never split."""
        is_whole = self.role in (Role.WHOLE, Role.EVERY_HEAD, Role.EVERY_SLICE)
        return 0 if is_whole else math.gcd(*(section.length for section in self.sections))


Table = dict[str, Weight]  # by `module.weight` or `module.bias`


def cut(name: str, lengths: Iterable[int], *other_sizes: int) -> tuple[TensorSection, ...]:
    """Cut a tensor that holds several projections into a section for each."""
    lengths = list(lengths)
    shape = (sum(lengths), *other_sizes)
    return tuple(TensorSection(name, shape, sum(lengths[:index]), length) for index, length in enumerate(lengths))


def linear(module: str, role: Role, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Table:
    """Fuse Hugging Face's linear layers that read one input. `outputs` has the name and the width of each."""
    matrices = {f"{name}.weight": (width, inputs) for name, width in outputs.items()}
    table = {f"{module}.weight": Weight.of(role, matrices, dim=int(role is Role.ROW))}
    if bias:
        vectors = {f"{name}.bias": (width,) for name, width in outputs.items()}
        table[f"{module}.bias"] = Weight.of(Role.WHOLE if role is Role.ROW else role, vectors)
    return table


def vector(module: str, role: Role, name: str, size: int) -> Table:
    return {f"{module}.weight": Weight.of(role, {name: (size,)})}

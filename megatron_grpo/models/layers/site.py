"""Where a layer runs: on a rank of the trainer, or in the embedded engine.

A layer does its own arithmetic. The site holds its weights, and does all that involves other ranks or other tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.delta.net import DeltaInputs
from megatron_grpo.kernels.layers import accumulation
from megatron_grpo.kernels.layers.accumulation import Unstack
from megatron_grpo.kernels.layers.functions import Grouping
from megatron_grpo.kernels.layers.norms import HeadNorms, Norm
from megatron_grpo.kernels.layers.packed import Packed
from megatron_grpo.models.rope import Rope
from megatron_grpo.models.weights import Role, Table

if TYPE_CHECKING:
    from megatron_grpo.models.lora.adapter import LoraPair

Tensor = torch.Tensor
# Maps rows that are sorted by this rank's experts, and the gate of each, to their outputs.
RunExperts = Callable[[Tensor, Tensor, Grouping], Tensor]


class ResidualStream(NamedTuple):
    """The residual stream. What a block adds to it waits for the next norm, which adds it in the same pass."""

    settled: Tensor
    pending: Tensor | None = None

    def total(self) -> Tensor:
        return self.settled if self.pending is None else self.settled + self.pending


@dataclass(frozen=True)
class AttentionSpec:
    """How queries meet the keys of their row."""

    kv_heads: int
    dim: int  # of queries, keys and values
    scale: float
    rope: Rope | None  # it rotates the first dimensions of a head
    window: int | None = None  # the keys that a query sees, its own included


# What a layer hands to later ones: keys and values under their kind of attention, or an input under its layer's index.
HandedKey = AttentionSpec | int


class Routing(NamedTuple):
    probabilities: Tensor  # float32 [rows, experts]
    chosen: Tensor  # [rows, per_token]
    gates: Tensor  # float32 [rows, per_token]


class Site(ABC):
    """One layer in one forward pass. Tensors have a row for each token. The defaults are those of a lone rank."""

    kernels: Kernels
    index: int  # of the layer
    table: Table  # the layer's weights
    handed: dict[HandedKey, Tensor]  # the same for all layers of the pass
    pairs: Mapping[str, Sequence["LoraPair"]]  # the adapter's pairs in this layer, by module
    tensor_rank, tensor_size = 0, 1
    expert_tensor_rank = 0

    @abstractmethod
    def token_ids(self, in_images: int) -> Tensor:
        """Return the id of each row that `for_all_heads` gives. An image's tokens get the id `in_images`."""

    @abstractmethod
    def weight(self, module: str) -> Tensor:
        """Return this rank's part of the module's weight."""

    def matrix(self, module: str) -> Tensor | Packed:
        """Return the weight of a linear layer or of experts, which may be quantized."""
        return self.weight(module)

    @abstractmethod
    def bias(self, module: str) -> Tensor: ...

    @abstractmethod
    def factor(self, module: str) -> Tensor:
        """Return this rank's part of a weight in the adapter's table."""

    @abstractmethod
    def constant(self, name: str) -> Tensor:
        """Return one of the layer's `constants`, in float32."""

    @abstractmethod
    def rotate(
        self, attention: AttentionSpec, heads: Tensor, kv_heads: int, norms: HeadNorms | None
    ) -> tuple[Tensor, Tensor]:
        """Norm and rotate [rows, queries and keys and values, dim], into the query and the entries for `attend`."""

    @abstractmethod
    def attend(self, attention: AttentionSpec, query: Tensor, entries: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend to earlier tokens."""

    @abstractmethod
    def run_delta_net(self, inputs: DeltaInputs) -> Tensor:
        """Run the gated delta net over each row's tokens."""

    @abstractmethod
    def dispatch(self, hidden: Tensor, routing: Routing, run: RunExperts) -> Tensor:
        """Return the sum of each row's experts' outputs."""

    def linear(self, module: str, x: Tensor) -> Tensor:
        """Apply a linear layer, with its bias, its adapter and the exchanges that its role needs."""
        if self.table[f"{module}.weight"].role is Role.WHOLE:
            return self.float32_linear(module, x).to(x.dtype)
        return self._adapt(module, x, self.project(module, x))

    def project(self, module: str, x: Tensor) -> Tensor:
        """Apply a column or row layer, without its adapter."""
        bias = self.bias(module) if f"{module}.bias" in self.table else None
        matrix = self.matrix(module)
        if self.tensor_size == 1:
            return accumulation.linear(x, matrix, bias, x.dtype, self.kernels)
        if self.table[f"{module}.weight"].role is Role.COLUMN:
            return accumulation.linear(self.for_all_heads(x), matrix, bias, x.dtype, self.kernels)
        output = self.summed_over_heads(accumulation.linear(x, matrix, None, x.dtype, self.kernels))
        return output if bias is None else output + bias

    def float32_linear(self, module: str, x: Tensor) -> Tensor:
        """Apply a linear layer that every rank holds whole, and leave the result in float32."""
        output = accumulation.linear(x, self.matrix(module), None, torch.float32, self.kernels)
        return self._adapt(module, x, output + self.bias(module) if f"{module}.bias" in self.table else output)

    def grouped_linear(self, module: str, rows: Tensor, unstack: Unstack, grouping: Grouping) -> Tensor:
        """Pass each row through its expert's matrix."""
        output = accumulation.grouped_linear(rows, self.matrix(module), unstack, grouping)
        if module not in self.pairs:
            return output
        narrow = accumulation.grouped_linear(rows, self.factor(f"{module}_a"), as_stored, grouping)
        narrow = narrow * self.pairs[module][0].scale
        return output + accumulation.grouped_linear(narrow, self.factor(f"{module}_b0"), as_stored, grouping)

    def replay_or_record(self, chosen: Tensor) -> Tensor:
        """Return the experts to use, given those that the router has chosen."""
        return chosen

    def norm(self, module: str, x: Tensor, norm: Norm) -> Tensor:
        return self.add_norm(module, ResidualStream(x), norm)[1]

    def add_norm(self, module: str, stream: ResidualStream, norm: Norm) -> tuple[Tensor, Tensor]:
        """Return the stream's total, and the norm of that."""
        return self.kernels.add_norm(*stream, self.weight(module), norm)

    def summed_over_heads(self, x: Tensor) -> Tensor:
        """Sum a row layer's partial results over the TP ranks. Under SP, each rank keeps only its own tokens."""
        return x

    def for_all_heads(self, x: Tensor) -> Tensor:
        """Prepare an input that each TP rank's heads read. Under SP, this gathers the other ranks' tokens."""
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """Concatenate the last dimension over the TP ranks."""
        return x

    def recomputable(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Call the function. Under selective recomputation, only its inputs are kept for backward."""
        return function(*inputs)

    def _adapt(self, module: str, x: Tensor, output: Tensor) -> Tensor:
        """Add the adapter's product to `output`. Only the `rank` columns of the product with A cross TP ranks."""
        if not (pairs := self.pairs.get(module)):
            return output
        narrow = accumulation.linear(x, self.factor(f"{module}_a"), None, torch.float32, self.kernels)
        role, parts = pairs[0].projection.role, 1
        if role is Role.COLUMN:
            narrow, parts = self.for_all_heads(narrow), self.tensor_size
        elif role is Role.ROW:
            narrow = self.summed_over_heads(narrow)
        shares = narrow.split([pair.rank for pair in pairs], 1)
        return accumulation.add_to_columns(
            output,
            [(share * pair.scale).to(output.dtype) for share, pair in zip(shares, pairs, strict=True)],
            [self.factor(f"{module}_b{index}") for index in range(len(pairs))],
            [pair.projection.first_output // parts for pair in pairs],
            self.kernels,
        )


def as_stored(stack: Tensor) -> Tensor:
    return stack

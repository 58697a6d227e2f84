"""Where a layer runs: on a rank of the trainer, or in the embedded engine.

A layer does its own arithmetic. The site holds its weights, and does all that involves other ranks or other tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.layer_functions import Grouping
from megatron_grpo.models.rope import Rope

Tensor = torch.Tensor
# From a parameter, or its gradient buffer, to a view of it as [experts, outputs, inputs].
Unstack = Callable[[Tensor], Tensor]
# From rows that are sorted by this rank's experts, and the gate of each, to their outputs.
RunExperts = Callable[[Tensor, Tensor, Grouping], Tensor]


@dataclass(frozen=True)
class Norm:
    eps: float
    centered: bool = False  # it scales by 1 + weight

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()  # as a view, a key would keep all three projections until backward
        if not self.centered:
            return F.rms_norm(x, weight.shape, weight, self.eps)
        normed = F.rms_norm(x, weight.shape, None, self.eps)
        return torch.addcmul(normed, normed, weight)  # in bfloat16, 1 + weight would lose most of the weight


@dataclass(frozen=True)
class Lookback:
    """How queries meet the keys of their row."""

    kv_heads: int
    dim: int  # of queries, keys and values
    scale: float
    rope: Rope | None  # it turns the first dimensions of a head
    window: int | None = None  # the keys that a query sees, its own included


class Routing(NamedTuple):
    probabilities: Tensor  # float32 [rows, experts]
    chosen: Tensor  # [rows, per_token]
    gates: Tensor  # float32 [rows, per_token]


class Site(ABC):
    """One layer in one forward pass. Tensors have a row for each token. The defaults are those of a lone rank."""

    kernels: Kernels
    tensor_rank, tensor_size = 0, 1
    expert_tensor_rank = 0

    @abstractmethod
    def weight(self, module: str) -> Tensor:
        """This rank's part."""

    @abstractmethod
    def bias(self, module: str) -> Tensor: ...

    @abstractmethod
    def linear(self, module: str, x: Tensor) -> Tensor:
        """With its bias, and with the exchanges that its role needs."""

    @abstractmethod
    def float32_linear(self, module: str, x: Tensor) -> Tensor:
        """Of a whole weight, with its bias. The result is not rounded."""

    @abstractmethod
    def grouped_linear(self, module: str, rows: Tensor, unstack: Unstack, grouping: Grouping) -> Tensor:
        """Each row through its expert's matrix."""

    @abstractmethod
    def constant(self, name: str) -> Tensor:
        """One of the layer's `constants`, in float32."""

    @abstractmethod
    def attend(self, lookback: Lookback, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """All [rows, heads, dim], and not yet rotated."""

    @abstractmethod
    def recur(self, inputs: Tensor, taps: Tensor, log_decay: Tensor, strength: Tensor, key_dim: int) -> Tensor:
        """As `kernels.delta_net.forest_delta_net`."""

    @abstractmethod
    def dispatch(self, hidden: Tensor, routing: Routing, run: RunExperts) -> Tensor:
        """For each row, the sum of its experts' outputs."""

    def attend_joined(self, lookback: Lookback, heads: Tensor, kv_heads: int, sinks: Tensor | None) -> Tensor:
        """`heads` has the queries, the keys and the values side by side."""
        query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        return self.attend(lookback, query, key, value, sinks)

    def replay_or_record(self, chosen: Tensor) -> Tensor:
        """The experts to use, given those that the router has chosen."""
        return chosen

    def norm(self, module: str, x: Tensor, norm: Norm) -> Tensor:
        return norm(x, self.weight(module))

    def for_all_heads(self, x: Tensor) -> Tensor:
        """From the tokens that a whole weight meets, to those that a column layer gives."""
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """The last dimensions of all TP ranks, end to end."""
        return x

    def recomputable(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Selective recomputation keeps only the inputs."""
        return function(*inputs)

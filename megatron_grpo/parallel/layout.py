"""The sizes of a parallel layout, and each rank's place in it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megatron_grpo.config.sections.training import ParallelConfig
from megatron_grpo.errors import InputError


class Place(NamedTuple):
    tensor: int
    context: int
    data: int
    pipeline: int


@dataclass(frozen=True)
class Layout:
    """Ranks count through TP fastest, then CP, DP and PP, as in Megatron.

    For the experts, a stage's ranks count anew: through expert TP fastest, then EP, and then the experts' replicas.
    """

    tensor: int = 1
    context: int = 1
    data: int = 1
    pipeline: int = 1
    expert: int = 1
    expert_tensor: int = 1

    @classmethod
    def resolve(cls, parallel: ParallelConfig, world_size: int | None = None) -> "Layout":
        """Return the layout for `world_size` ranks or, without that, the smallest that the config allows."""
        replica = parallel.replica_size
        spare = parallel.tensor // parallel.expert_tensor_size  # TP ranks that EP can use too
        least_data = parallel.expert // math.gcd(parallel.expert, spare * parallel.context)
        if parallel.data is not None and parallel.data % least_data != 0:
            names, factor = (" × TP ÷ expert TP", f" × {spare}") if spare > 1 else ("", "")
            raise InputError(
                f"parallel.expert={parallel.expert} must divide DP × CP{names} = "
                f"{parallel.data} × {parallel.context}{factor}; "
                f"values of parallel.data that work: {_multiples(least_data)}"
            )
        least = replica * (parallel.data or least_data)
        world_size = world_size or least
        sizes = f"TP {parallel.tensor} × PP {parallel.pipeline} × CP {parallel.context}"
        if parallel.data is not None and world_size != least:
            raise InputError(f"{sizes} × DP {parallel.data} needs {least} ranks, but the world size is {world_size}")
        if world_size % least != 0:
            experts = f" with EP {parallel.expert}" if parallel.expert > 1 else ""
            raise InputError(
                f"{sizes}{experts} does not fit a world size of {world_size}; sizes that work: {_multiples(least)}"
            )
        data = world_size // replica
        return cls(
            parallel.tensor, parallel.context, data, parallel.pipeline, parallel.expert, parallel.expert_tensor_size
        )

    @property
    def world_size(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline

    def place(self, rank: int) -> Place:
        rank, tensor = divmod(rank, self.tensor)
        rank, context = divmod(rank, self.context)
        pipeline, data = divmod(rank, self.data)
        return Place(tensor, context, data, pipeline)

    def experts_of(self, rank: int, count: int) -> range:
        """Which of a layer's `count` experts a rank holds a slice of."""
        held = count // self.expert
        first = rank // self.expert_tensor % self.expert * held
        return range(first, first + held)

    def replica(self, data: int) -> list[int]:
        """The ranks of one DP replica. The first is its leader."""
        width = self.tensor * self.context
        return [(stage * self.data + data) * width + i for stage in range(self.pipeline) for i in range(width)]

    @property
    def leaders(self) -> list[int]:
        return [data * self.tensor * self.context for data in range(self.data)]

    def ranks_holding_model(self, rank: int) -> list[int]:
        """The nearest ranks that together hold every weight, `rank` first."""
        stage_size, width = self.world_size // self.pipeline, math.lcm(self.tensor, self.expert_tensor * self.expert)
        first = rank % stage_size // width * width
        ranks = (stage * stage_size + first + i for stage in range(self.pipeline) for i in range(width))
        return sorted(ranks, key=lambda other: abs(other - rank))

    def __str__(self) -> str:
        experts = f", EP {self.expert}" if self.expert > 1 else ""
        if self.expert_tensor != self.tensor:
            experts += f", expert TP {self.expert_tensor}"
        return f"TP {self.tensor} × PP {self.pipeline} × CP {self.context} × DP {self.data}{experts}"


def _multiples(size: int) -> str:
    return f"{size}, {2 * size}, {3 * size}, ..."

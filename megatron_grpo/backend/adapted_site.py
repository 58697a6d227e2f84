"""A layer's site with LoRA. Of its input's product with A, only `rank` columns cross between TP ranks."""

from collections.abc import Callable
from typing import Any

from megatron.core import tensor_parallel

from megatron_grpo.backend import accumulation
from megatron_grpo.backend.forest import Forest
from megatron_grpo.backend.site import RankSite
from megatron_grpo.kernels.layer_functions import Grouping
from megatron_grpo.models.layers.site import Tensor, Unstack
from megatron_grpo.models.weights import Role


class AdaptedSite(RankSite):
    def __init__(self, module: Any, forest: Forest, factor: Callable[[str], Tensor]) -> None:
        """`factor` gives this rank's part of a weight in the adapter's table."""
        super().__init__(module, forest)
        self._pairs, self._factor = module.adapter.by_module, factor

    def linear(self, module: str, x: Tensor) -> Tensor:
        output, role = super().linear(module, x), self._module.layer.table[f"{module}.weight"].role
        return output if role is Role.WHOLE else self._adapt(module, x, output)  # a whole one took the way below

    def float32_linear(self, module: str, x: Tensor) -> Tensor:
        return self._adapt(module, x, super().float32_linear(module, x))

    def grouped_linear(self, module: str, rows: Tensor, unstack: Unstack, grouping: Grouping) -> Tensor:
        output = super().grouped_linear(module, rows, unstack, grouping)
        if module not in self._pairs:
            return output
        narrow = accumulation.grouped_linear(rows, self._factor(f"{module}_a"), _as_it_is, grouping)
        narrow = narrow * self._pairs[module][0].scale
        return output + accumulation.grouped_linear(narrow, self._factor(f"{module}_b0"), _as_it_is, grouping)

    def _adapt(self, module: str, x: Tensor, output: Tensor) -> Tensor:
        if not (pairs := self._pairs.get(module)):
            return output
        narrow = accumulation.float32_linear(x, self._factor(f"{module}_a"))
        role, parts = pairs[0].projection.role, 1
        if role is Role.COLUMN:
            narrow, parts = self.for_all_heads(narrow), self.tensor_size
        elif role is Role.ROW:
            narrow = self._summed_over_heads(narrow)
        shares = narrow.split([pair.rank for pair in pairs], 1)
        return accumulation.add_to_columns(
            output,
            [(share * pair.scale).to(output.dtype) for share, pair in zip(shares, pairs, strict=True)],
            [self._factor(f"{module}_b{index}") for index in range(len(pairs))],
            [pair.projection.first_output // parts for pair in pairs],
        )

    def _summed_over_heads(self, x: Tensor) -> Tensor:
        if self._module.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=self._tensor_group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(x, group=self._tensor_group)


def _as_it_is(stack: Tensor) -> Tensor:
    return stack

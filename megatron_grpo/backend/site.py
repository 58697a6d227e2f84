"""A layer's site on one rank of the trainer: its weights, and TP, SP and EP."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel

from megatron_grpo.backend.experts import Dispatch
from megatron_grpo.backend.forest import Forest
from megatron_grpo.backend.mixing import MixingSite
from megatron_grpo.kernels.layers.norms import HeadNorms
from megatron_grpo.models.layers.site import (
    AttentionSpec,
    HandedKey,
    Norm,
    ResidualStream,
    Routing,
    RunExperts,
    Tensor,
)


class RankSite(MixingSite):
    def __init__(self, module: Any, forest: Forest, handed: dict[HandedKey, Tensor], tile: slice | None = None) -> None:
        """`module` is the layer's `LayerModule`, which cannot be imported here.

        With a `tile`, it runs only those of this rank's rows, and only the part of the layer after the mixer.
        """
        self._module, self._parts, self._forest = module, module.parts, forest
        self._rows = tile or slice(None)
        self._is_selective = forest.recompute == "selective" and tile is None  # a tile is recomputed as a whole
        self.kernels, self.index, self.table, self.handed = forest.kernels, module.index, module.layer.table, handed
        # Before step 1, an adapter that began as 0 added nothing.
        self.pairs = {} if forest.is_initial and not module.initial_factors else module.adapter.by_module
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self.tensor_rank, self.tensor_size = self._tensor_group.rank(), self._tensor_group.size()
        self.expert_tensor_rank = parallel_state.get_expert_tensor_parallel_group().rank()

    def token_ids(self, in_images: int) -> Tensor:
        tokens, is_image = self._forest.tokens, self._forest.in_images
        return tokens if is_image is None else tokens.masked_fill(is_image, in_images)

    def weight(self, module: str) -> Tensor:
        return self._parts[module]().weight

    def bias(self, module: str) -> Tensor:
        return self._parts[module]().bias

    def constant(self, name: str) -> Tensor:
        return self._module.constants[name]

    def factor(self, module: str) -> Tensor:
        return (
            self._module.initial_factors[module] if self._forest.is_initial else self._module.factors[module]().weight
        )

    def project(self, module: str, x: Tensor) -> Tensor:
        if not self._module.has_megatron_linears:
            return super().project(module, x)
        return self._parts[module](x.unsqueeze(1))[0].squeeze(1)

    def add_norm(self, module: str, stream: ResidualStream, norm: Norm) -> tuple[Tensor, Tensor]:
        if module not in self._module.fused_norms:
            return super().add_norm(module, stream, norm)
        hidden = stream.total()
        return hidden, hidden

    def summed_over_heads(self, x: Tensor) -> Tensor:
        if self._module.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=self._tensor_group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(x, group=self._tensor_group)

    def for_all_heads(self, x: Tensor) -> Tensor:
        if self._module.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(x.contiguous(), group=self._tensor_group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self._tensor_group)

    def join_columns(self, x: Tensor) -> Tensor:
        columns = x.movedim(-1, 0).contiguous()
        return tensor_parallel.gather_from_sequence_parallel_region(columns, group=self._tensor_group).movedim(0, -1)

    def recomputable(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._is_selective and torch.is_grad_enabled():
            return tensor_parallel.checkpoint(function, False, *inputs)
        return function(*inputs)

    def rotate(
        self, attention: AttentionSpec, heads: Tensor, kv_heads: int, norms: HeadNorms | None
    ) -> tuple[Tensor, Tensor]:
        return self.kernels.rotate_heads(heads, kv_heads, self._forest.rotations.get(attention.rope), norms)

    def replay_or_record(self, chosen: Tensor) -> Tensor:
        tape = self._forest.tape
        return tape.replay_or_record(self._expert_layer, chosen, self._rows) if tape else chosen

    def dispatch(self, hidden: Tensor, routing: Routing, run: RunExperts) -> Tensor:
        """Run the experts. Selective recomputation covers all but the routing."""
        if self._forest.watch:
            routing = self._forest.watch(self._expert_layer, routing, self._rows)
        dispatch = Dispatch(routing.chosen, routing.probabilities.shape[1], self.kernels)
        return self.recomputable(partial(dispatch.mix, run), hidden, routing.gates)

    @property
    def _expert_layer(self) -> int:
        return self._forest.model.expert_layers.index(self.index)

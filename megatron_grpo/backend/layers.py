"""Our modules inside Megatron's GPT. They give its stock layers packing, shared prompts, CP, SP and fusions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams

from megatron_grpo.backend import workarounds
from megatron_grpo.kernels.attention import forest_attention
from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.layer_functions import Rotation, swiglu
from megatron_grpo.kernels.spans import Span


@dataclass(kw_only=True)
class Forest(PackedSeqParams):
    """A micro-batch's structure. Megatron hands it to every layer, in recomputation too."""

    index: int  # of the micro-batch
    spans: tuple[Span, ...]
    key_order: torch.Tensor | None
    rotation: Rotation


class ForestAttention(torch.nn.Module):
    def __init__(self, config: Any, **unused: Any) -> None:
        super().__init__()
        self.scale = config.softmax_scale

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: None,
        *,
        packed_seq_params: Forest,
        **unused: Any,
    ) -> torch.Tensor:
        """[rows, 1, heads, dim] to [rows, 1, heads·dim]."""
        forest = packed_seq_params
        query, key = forest.rotation(query.squeeze(1)), forest.rotation(key.squeeze(1))
        value = value.squeeze(1).contiguous()  # as a view, it would keep all three projections until backward
        if forest.key_order is not None:
            # Each CP rank keeps its own queries and sees all keys. Backward sums the keys' gradients over ranks.
            gathered = tensor_parallel.gather_from_sequence_parallel_region(
                torch.stack([key, value], 1), group=parallel_state.get_context_parallel_group()
            )
            key, value = gathered.index_select(0, forest.key_order).unbind(1)
        return forest_attention(query, key, value, forest.spans, self.scale).reshape(len(query), 1, -1)


class GatedMLP(torch.nn.Module):
    """The two projections of a stock MLP, around our SwiGLU.

    Megatron's fused one needs torch.compile, and without that takes more passes than no fusion at all.
    """

    def __init__(self, stock: Any, kernels: Kernels) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2, self._kernels = stock.linear_fc1, stock.linear_fc2, kernels

    def forward(self, hidden: torch.Tensor, **unused: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """[rows, 1, H] to the same, and a bias that is yet to be added."""
        projected, bias = self.linear_fc1(hidden)
        projected = projected if bias is None else projected + bias
        output, bias = self.linear_fc2(swiglu(projected.squeeze(1), None, self._kernels).unsqueeze(1))
        return output, workarounds.returnable(bias)


@dataclass(frozen=True)
class ScaledResidual:
    """In the place of Megatron's bias-dropout-add, which has no multiplier."""

    multiplier: float

    def __call__(self, training: bool, fused: bool) -> Callable[..., torch.Tensor]:
        return self._add

    def _add(
        self, branch: tuple[torch.Tensor, torch.Tensor | None], residual: torch.Tensor, dropout: float
    ) -> torch.Tensor:
        output, bias = branch
        return residual.add(output if bias is None else output + bias, alpha=self.multiplier)


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # Under SP each TP rank sees other rows, and this mark has Megatron sum the gradient over them.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.contiguous())  # as a view, a key would keep all three projections until backward


class Trunk(GPTModel):
    """A pipeline chunk that leaves positions to its attention, and stops short of the logits."""

    def __init__(self, *args: Any, embedding_multiplier: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._embedding_multiplier = embedding_multiplier
        if self.post_process:
            # The fused head projects. The layer is still called, as an overlapped gather waits in its hook.
            self.output_layer.forward = lambda hidden: hidden

    @property
    def head_weight(self) -> torch.Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    def forward(self, tokens: torch.Tensor, forest: Forest) -> torch.Tensor:
        hidden = self.embedding(tokens[None], None) if self.pre_process else None
        if hidden is not None and self._embedding_multiplier != 1:
            hidden = hidden * self._embedding_multiplier
        hidden = self.decoder(hidden, None, packed_seq_params=forest)
        return self.output_layer(hidden) if self.post_process else hidden

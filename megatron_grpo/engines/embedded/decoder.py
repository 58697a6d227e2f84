"""A forward-only decoder over tensors with Hugging Face names."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from megatron_grpo.engines.embedded.linear import Linears
from megatron_grpo.kernels.elementwise import swiglu
from megatron_grpo.kernels.products import product
from megatron_grpo.models.architecture import EMBEDDING, FINAL_NORM, FUSED_DOWN, FUSED_GATE_UP, Architecture

# (layer, query [tokens, heads, dim], entries [tokens, key or value, kv_heads, dim]) to the attention output
Attend = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]

_FUSED = {"q_proj": ("qkv_proj", "q_proj", "k_proj", "v_proj"), "gate_proj": ("gate_up_proj", "gate_proj", "up_proj")}


class Decoder:
    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device, float32_logits: bool) -> None:
        """`tensors` start unset. Projections of one input are views into one matrix, so they take one GEMM."""
        self.model, self.dtype = model, dtype
        self.device = torch.empty(0, device=device).device  # with its index, for other threads
        self._widens_logits = float32_logits and dtype != torch.float32
        self.tensors: dict[str, torch.Tensor] = {}
        self.linear = Linears(self.tensors)
        shapes = model.shapes()
        for name, shape in shapes.items():
            if (first := name.split(".")[-2]) in _FUSED:
                fused, *parts = (name.replace(first, part) for part in _FUSED[first])
                rows = [shapes[part][0] for part in parts]
                self.tensors[fused] = torch.empty(sum(rows), *shape[1:], dtype=dtype, device=device)
                self.tensors.update(zip(parts, self.tensors[fused].split(rows), strict=True))
            elif name not in self.tensors:
                self.tensors[name] = torch.empty(shape, dtype=dtype, device=device)

    def hidden_states(self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        model, heads = self.model, [self.model.heads, self.model.kv_heads]
        hidden = self.tensors[EMBEDDING][tokens].mul_(model.multipliers.embedding)
        angles = model.rope.angles(positions)[:, None]
        cos, sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], 2)
        for layer in range(model.layers):
            prefix = f"model.layers.{layer}."
            qkv = self.linear(self._norm(hidden, f"{prefix}input_layernorm.weight"), f"{prefix}self_attn.qkv_proj")
            qkv = qkv.view(len(tokens), -1, model.head_dim)
            rotary = qkv[:, : sum(heads)]
            if model.qk_norm:
                for part, letter in zip(rotary.split(heads, 1), "qk", strict=True):
                    part.copy_(self._norm(part, f"{prefix}self_attn.{letter}_norm.weight"))
            # In place, so that keys and values stay together, and are stored by one copy.
            torch.addcmul(rotary * cos, rotary.roll(model.head_dim // 2, 2), sin, out=rotary)
            attended = attend(layer, qkv[:, : model.heads], qkv[:, model.heads :].unflatten(1, (2, -1)))
            hidden.add_(self.linear(attended.flatten(1), f"{prefix}self_attn.o_proj"), alpha=model.multipliers.residual)
            normed = self._norm(hidden, f"{prefix}post_attention_layernorm.weight")
            hidden.add_(self._feed_forward(normed, prefix), alpha=model.multipliers.residual)
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden, head = self._norm(hidden, FINAL_NORM), self.tensors[self.model.head_name]
        hidden /= self.model.multipliers.logit_divisor  # far fewer values than the logits
        if self._widens_logits:
            return product(hidden, head.T, hidden.new_empty(len(hidden), len(head), dtype=torch.float32))
        return self.linear(hidden, self.model.head_name.removesuffix(".weight"))

    def _feed_forward(self, hidden: torch.Tensor, prefix: str) -> torch.Tensor:
        if self.model.fused_mlp:
            return self.linear(swiglu(self.linear(hidden, prefix + FUSED_GATE_UP), None), prefix + FUSED_DOWN)
        return (self._experts if self.model.experts else self._mlp)(hidden, f"{prefix}mlp")

    def _mlp(self, hidden: torch.Tensor, prefix: str) -> torch.Tensor:
        return self.linear(swiglu(self.linear(hidden, f"{prefix}.gate_up_proj"), None), f"{prefix}.down_proj")

    def _experts(self, hidden: torch.Tensor, prefix: str) -> torch.Tensor:
        assert self.model.experts
        probabilities = F.linear(hidden.float(), self.tensors[f"{prefix}.gate.weight"].float()).softmax(1)
        gates, chosen = probabilities.topk(self.model.experts.per_token, 1)
        if self.model.experts.renormalize:
            gates /= gates.sum(1, keepdim=True)
        output = torch.zeros_like(hidden, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            output.index_add_(0, rows, self._mlp(hidden[rows], f"{prefix}.experts.{expert}") * gates[rows, slots, None])
        return output.to(hidden.dtype)

    def _norm(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        return F.rms_norm(hidden, hidden.shape[-1:], self.tensors[name], self.model.norm_eps)

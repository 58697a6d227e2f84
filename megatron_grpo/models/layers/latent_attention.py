"""DeepSeek's attention, whose queries, keys and values are expanded from narrow latent vectors."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from megatron_grpo.models.layers.block import KeptBytes, Mixer, Sizing
from megatron_grpo.models.layers.site import AttentionSpec, Norm, Site, Tensor
from megatron_grpo.models.rope import Rope
from megatron_grpo.models.weights import Role, Table, linear, vector

_NORM = Norm(1e-6)  # transformers does not take this one from the config


@dataclass(frozen=True)
class LatentAttention(Mixer):
    heads: int
    query_rank: int | None  # None: queries come straight from the hidden state
    kv_rank: int
    plain_dim: int  # the part of a query or key that rope leaves alone
    rope_dim: int  # the other part, in which all heads have the same key
    value_dim: int
    rope: Rope
    scale: float
    interleaved: bool  # rope rotates neighbours, and not the two halves
    bias: bool = False

    def table(self, hidden: int) -> Table:
        queries, entries = (self.heads * (self.plain_dim + dim) for dim in (self.rope_dim, self.value_dim))
        if self.query_rank:
            table = (
                linear("q_down", Role.WHOLE, {"self_attn.q_a_proj": self.query_rank}, hidden, self.bias)
                | vector("q_norm", Role.WHOLE, "self_attn.q_a_layernorm.weight", self.query_rank)
                | linear("q_up", Role.COLUMN, {"self_attn.q_b_proj": queries}, self.query_rank)
            )
        else:
            table = linear("q_up", Role.COLUMN, {"self_attn.q_proj": queries}, hidden)
        latent = {"self_attn.kv_a_proj_with_mqa": self.kv_rank + self.rope_dim}
        return (
            table
            | linear("kv_down", Role.WHOLE, latent, hidden, self.bias)
            | vector("kv_norm", Role.WHOLE, "self_attn.kv_a_layernorm.weight", self.kv_rank)
            | linear("kv_up", Role.COLUMN, {"self_attn.kv_b_proj": entries}, self.kv_rank)
            | linear("output", Role.ROW, {"self_attn.o_proj": hidden}, self.heads * self.value_dim, self.bias)
        )

    def forward(self, hidden: Tensor, site: Site) -> Tensor:
        heads = self.heads // site.tensor_size
        narrow = site.norm("q_norm", site.linear("q_down", hidden), _NORM) if self.query_rank else hidden
        query = site.linear("q_up", narrow).unflatten(1, (heads, -1))
        latent, rope_key = site.linear("kv_down", hidden).split([self.kv_rank, self.rope_dim], 1)
        entries = site.linear("kv_up", site.norm("kv_norm", latent, _NORM)).unflatten(1, (heads, -1))
        plain_key, value = entries.split([self.plain_dim, self.value_dim], 2)
        query = self._head(*query.split([self.plain_dim, self.rope_dim], 2))
        key = self._head(plain_key, site.for_all_heads(rope_key)[:, None].expand(-1, heads, -1))
        # The kernels take values of the keys' width.
        joined = torch.cat([query, key, F.pad(value, (0, key.shape[2] - self.value_dim))], 1)
        attended = site.attend(self.attention, *site.rotate(self.attention, joined, heads, None), None)
        return site.linear("output", attended[..., : self.value_dim].flatten(1))

    def _head(self, plain: Tensor, turning: Tensor) -> Tensor:
        """Join a head's parts in rope's order. Scores do not depend on the order, as queries and keys share it."""
        halves = [turning[..., 0::2], turning[..., 1::2]] if self.interleaved else [turning]
        return torch.cat([*halves, plain], 2)

    @cached_property
    def attention(self) -> AttentionSpec:
        return AttentionSpec(self.heads, self.plain_dim + self.rope_dim, self.scale, self.rope)

    @property
    def pair_products(self) -> int:
        return self.heads * (self.plain_dim + self.rope_dim + self.value_dim)

    def served_cache(self, tensor: int) -> int:
        return self.kv_rank + self.rope_dim

    def kept(self, sizing: Sizing) -> KeptBytes:
        layout, element = sizing.layout, sizing.element
        heads = element * self.heads * self.attention.dim / layout.tensor
        latents = (self.kv_rank + (self.query_rank or 0)) * (sizing.normed + element)
        always = heads * (4 + self.value_dim / self.attention.dim) + latents
        passing = 2 * heads * (1 + (1 + 4 / element) * layout.context)  # the keys' gradients are summed in float32
        return KeptBytes(always, 2 * heads * (layout.context - 1), passing)

    def sizes(self) -> list[str]:
        return [f"{self.heads} heads"]

    def fits(self, tensor: int, context: int) -> bool:
        return self.heads % tensor == 0

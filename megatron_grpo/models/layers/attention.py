"""Grouped-query attention, with any of a window, sinks, norms on its heads, an output gate, and shared keys."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from megatron_grpo.kernels.layers.norms import HeadNorms
from megatron_grpo.models.layers.block import KeptBytes, Mixer, Sizing
from megatron_grpo.models.layers.site import AttentionSpec, Norm, Site, Tensor
from megatron_grpo.models.rope import Rope
from megatron_grpo.models.weights import Role, Table, Weight, cut, linear, vector


@dataclass(frozen=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float | None = None  # of the scores, in place of 1 / √head_dim
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Norm | None = None
    sinks: bool = False  # a logit for each head, which takes a share of the attention and has no value
    gated: bool = False  # each head's query is followed by a gate for its output
    fused: bool = False  # queries, keys and values are stored as one tensor, which has no bias
    norms_values: bool = False  # as `qk_norm` does the keys, but without a weight
    keys_as_values: bool = False  # one projection gives both
    # A layer that borrows has no keys or values. It attends to those of the last with the same `attention` that lends.
    sharing: Literal["lends", "borrows"] | None = None

    def table(self, hidden: int) -> Table:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"self_attn.q_proj": queries * (1 + self.gated)}
        widths |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj")[: self._entry_projections], keys)
        table = linear("qkv", Role.COLUMN, widths, hidden, self.qkv_bias)
        if self.fused:
            table = {"qkv.weight": Weight(Role.COLUMN, cut("self_attn.qkv_proj.weight", widths.values(), hidden))}
        if self.qk_norm:
            table |= vector("q_norm", Role.EVERY_HEAD, "self_attn.q_norm.weight", self.head_dim)
        if self.qk_norm and self.cached:
            table |= vector("k_norm", Role.EVERY_HEAD, "self_attn.k_norm.weight", self.head_dim)
        if self.sinks:
            table |= vector("sinks", Role.BY_HEAD, "self_attn.sinks", self.heads)
        return table | linear("output", Role.ROW, {"self_attn.o_proj": hidden}, queries, self.output_bias)

    def forward(self, hidden: Tensor, site: Site) -> Tensor:
        projected = site.linear("qkv", hidden)
        kv_heads = max(self.kv_heads // site.tensor_size, 1) if self.cached else 0
        if self.cached and (self.gated or self.keys_as_values or site.tensor_size > self.kv_heads):
            columns = self._entry_projections * self.kv_heads * self.head_dim // site.tensor_size
            query, entries = projected.split([projected.shape[1] - columns, columns], 1)
            query, *gate = query.unflatten(1, (self.heads // site.tensor_size, -1)).split(self.head_dim, 2)
            heads = torch.cat([query, *[self._local_entries(entries, site)] * (1 + self.keys_as_values)], 1)
        else:
            heads = projected.view(len(projected), -1, self.head_dim)
        query, entries = site.rotate(self.attention, heads, kv_heads, self._norms(site))
        if self.lends:
            site.handed[self.attention] = entries
        entries = entries if self.cached else site.handed[self.attention]
        attended = site.attend(self.attention, query, entries, site.weight("sinks") if self.sinks else None)
        return site.linear("output", (attended * torch.sigmoid(*gate) if self.gated else attended).flatten(1))

    def _norms(self, site: Site) -> HeadNorms | None:
        if not self.qk_norm:
            return None
        of_queries = site.weight("q_norm")
        of_keys = site.weight("k_norm") if self.cached else of_queries.detach()  # without keys, any weight will do
        return HeadNorms(self.qk_norm, of_queries, of_keys, self.norms_values)

    @property
    def _entry_projections(self) -> int:
        return 2 - self.keys_as_values if self.cached else 0

    def _local_entries(self, entries: Tensor, site: Site) -> Tensor:
        """Return the key heads that this rank's queries need, and then any value heads."""
        if site.tensor_size <= self.kv_heads:
            return entries.unflatten(1, (-1, self.head_dim))
        # Each rank has computed only a part of a head.
        heads = site.join_columns(entries.unflatten(1, (self._entry_projections, -1))).unflatten(2, (self.kv_heads, -1))
        return heads[:, :, site.tensor_rank * self.kv_heads // site.tensor_size]

    @cached_property
    def attention(self) -> AttentionSpec:
        return AttentionSpec(self.kv_heads, self.head_dim, self.scale or self.head_dim**-0.5, self.rope, self.window)

    @property
    def cached(self) -> AttentionSpec | None:
        return None if self.sharing == "borrows" else self.attention

    @property
    def lends(self) -> bool:
        return self.sharing == "lends"

    @property
    def pair_products(self) -> int:
        return 2 * self.heads * self.head_dim

    @property
    def sole_reader(self) -> str:
        return "qkv"

    def kept(self, sizing: Sizing) -> KeptBytes:
        queries = self.heads * self.head_dim / sizing.layout.tensor
        keys = max(self.kv_heads / sizing.layout.tensor, 1) * self.head_dim
        gathered = 2 * keys * (sizing.layout.context - 1)
        if not self.cached:
            keys, gathered = 0, gathered + 2 * keys * (sizing.layout.context > 1)
        values = sizing.normed if self.norms_values else sizing.element
        normed = sizing.normed * (queries + keys) + values * keys if self.qk_norm else 0
        always = 2 * sizing.element * (queries * (1 + self.gated) + keys) + normed
        # The keys' gradients are summed in float32.
        passing = 2 * sizing.element * queries + (4 + sizing.element) * (2 * keys + gathered)
        return KeptBytes(always, sizing.element * gathered, passing)

    def sizes(self) -> list[str]:
        return [f"{self.heads} heads", f"{self.kv_heads} KV heads"]

    def fits(self, tensor: int, context: int) -> bool:
        return self.heads % tensor == 0 and (self.kv_heads % tensor == 0 or tensor % self.kv_heads == 0)

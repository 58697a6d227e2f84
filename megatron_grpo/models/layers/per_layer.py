"""Gemma 4's per-layer embeddings. The first layer makes an input for every layer, which reads it after its MLP."""

from dataclasses import dataclass, replace

import torch

from megatron_grpo.kernels.layers import accumulation
from megatron_grpo.kernels.layers.elementwise import Gating
from megatron_grpo.kernels.layers.functions import swiglu
from megatron_grpo.models.layers.block import Block, KeptBytes, Sizing
from megatron_grpo.models.layers.site import Norm, Site, Tensor
from megatron_grpo.models.weights import Role, Table, Weight, linear, vector


@dataclass(frozen=True)
class PerLayerEmbedding:
    """A token's row of a second table, mixed with a projection of its embedding. TP splits the columns of both."""

    vocab_size: int
    layers: int
    width: int  # for each layer
    norm: Norm
    pad_id: int | None  # an image's tokens take its row, which is never trained

    @property
    def size(self) -> int:
        """The numbers in its table of rows."""
        return self.vocab_size * self.layers * self.width

    def table(self, hidden: int) -> Table:
        columns = self.layers * self.width
        rows = Weight.of(Role.BY_HEAD, {"embed_tokens_per_layer.weight": (self.vocab_size, columns)}, dim=1)
        table = {
            "per_layer_rows.weight": rows,
            **linear("per_layer_context", Role.COLUMN, {"per_layer_model_projection": columns}, hidden),
            **vector("per_layer_norm", Role.EVERY_HEAD, "per_layer_projection_norm.weight", self.width),
        }
        return {key: replace(weight, in_trunk=True) for key, weight in table.items()}

    def forward(self, embeddings: Tensor, site: Site) -> tuple[Tensor, ...]:
        """Return this rank's columns of each layer's input."""

        def by_layer(columns: Tensor) -> Tensor:
            return site.join_columns(columns).unflatten(1, (self.layers, self.width))

        def own(whole: Tensor) -> Tensor:
            return whole.chunk(site.tensor_size, 2)[site.tensor_rank]

        ids = site.token_ids(in_images=self.pad_id or 0)
        rows = by_layer(accumulation.look_up(ids, site.weight("per_layer_rows"), self.pad_id))
        context = by_layer(site.linear("per_layer_context", embeddings) * embeddings.shape[1] ** -0.5)
        context = site.norm("per_layer_norm", context, self.norm)
        scale = torch.tensor(self.width**0.5, dtype=rows.dtype)  # rounded, as the embedding's is
        return ((own(context) + own(rows) * scale) * 0.5**0.5).unbind(1)

    def kept(self, sizing: Sizing) -> KeptBytes:
        return KeptBytes(self.layers * self.width * sizing.normed)


@dataclass(frozen=True)
class PerLayerMlp(Block):
    """A gated MLP that has the layer's input in place of an up projection."""

    width: int
    gating: Gating

    def table(self, hidden: int) -> Table:
        gate = linear("per_layer_gate", Role.COLUMN, {"per_layer_input_gate": self.width}, hidden)
        return gate | linear("per_layer_down", Role.ROW, {"per_layer_projection": hidden}, self.width)

    def forward(self, hidden: Tensor, site: Site) -> Tensor:
        projected = torch.cat([site.linear("per_layer_gate", hidden), site.handed[site.index]], 1)
        return site.linear("per_layer_down", swiglu(projected, None, site.kernels, self.gating))

    @property
    def reads_norm(self) -> bool:
        return False

    def kept(self, sizing: Sizing) -> KeptBytes:
        return KeptBytes(sizing.element * (sizing.hidden + 3 * self.width) / sizing.layout.tensor)

    def sizes(self) -> list[str]:
        return [f"per-layer embeddings of width {self.width}"]
